"""Writes tiny data sets in the layouts that the loaders read."""

import colorsys

import numpy as np
from PIL import Image

GTSRB_HEADER = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId"
SIGN_COLOURS = {1: (200, 30, 30), 14: (30, 200, 30), 38: (30, 30, 200)}  # by sign id
RGBD_CLASSES = ["bump", "soda_can"]


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def write_noise_classes(root, count, classes=("cat", "dog"), seed=0, prefix=""):
    """Write `count` images of noise for each class, so that a model can only memorize the labels."""
    rng = np.random.default_rng(seed)
    for name in classes:
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            write_image(root / name / f"{prefix}{index}.png", rng.integers(256, size=(32, 32, 3)))
    return root


def write_gtsrb(root):
    """Three signs that differ in colour, each with three tracks of eight frames and two test images."""
    rng = np.random.default_rng(0)

    def write_listing(table, directory, names_and_ids):
        lines = [GTSRB_HEADER]
        for name, sign_id in names_and_ids:
            write_image(directory / name, np.array(SIGN_COLOURS[sign_id]) + rng.integers(-20, 21, (44, 40, 3)))
            lines.append(f"{name};40;44;5;5;35;39;{sign_id}")
        table.write_text("\n".join(lines) + "\n")

    for sign_id in SIGN_COLOURS:
        directory = root / f"GTSRB/Final_Training/Images/{sign_id:05}"
        names = [(f"{track:05}_{frame:05}.ppm", sign_id) for track in range(3) for frame in range(8)]
        write_listing(directory / f"GT-{sign_id:05}.csv", directory, names)
    names = [(f"{index:05}.ppm", sign_id) for index, sign_id in enumerate([38, 1, 14, 14, 1, 38])]
    write_listing(root / "GT-final_test.csv", root / "GTSRB/Final_Test/Images", names)
    return root


def write_gtsdb(root):
    """Dark scenes of 4x3 tiles. Each has one white sign, which overlaps four tiles by at least one pixel."""
    rng, numbers = np.random.default_rng(1), [0, 1, 2, 599, 600]
    for number in numbers:
        pixels = rng.integers(0, 60, (100, 130, 3))
        pixels[31:64, 40:65] = 255
        write_image(root / f"FullIJCNN2013/{number:05}.ppm", pixels)
    write_text(root / "FullIJCNN2013/gt.txt", "".join(f"{number:05}.ppm;40;31;64;63;14\n" for number in numbers))
    return root


def write_cifar10(root):
    """The binary files. Each class is noise around its own colour."""
    rng, directory = np.random.default_rng(0), root / "cifar-10-batches-bin"
    directory.mkdir(parents=True)
    colours = [np.array(colorsys.hsv_to_rgb(label / 10, 0.8, 200)) for label in range(10)]
    for name in ["test_batch", *(f"data_batch_{number}" for number in range(1, 6))]:
        with (directory / f"{name}.bin").open("wb") as file:
            for label in [*range(10)] * 2:
                planes = colours[label][:, None] + rng.integers(-30, 30, (3, 1024))
                file.write(bytes([label]) + planes.astype(np.uint8).tobytes())
    return directory


def make_rgbd_frame(label, seed):
    """Class 0 is dark and mostly near, and class 1 is bright and mostly far."""
    rng = np.random.default_rng(seed)
    depth = np.where((np.arange(24) > 3) == label, 1000, 700) * (rng.random((20, 24)) > 0.1)
    return rng.integers(20, size=(20, 24, 3), dtype=np.uint8) + 200 * label, depth.astype(np.uint16)


def write_rgbd(root, instances=(1, 2)):
    """Two classes. Each instance has two recordings of twelve frames."""
    for label, name in enumerate(RGBD_CLASSES):
        for instance in instances:
            directory = root / name / f"{name}_{instance}"
            directory.mkdir(parents=True)
            for recording, number in np.ndindex(2, 12):
                colour, depth = make_rgbd_frame(label, [instance, recording, number])
                for kind, image in {"crop": colour, "depthcrop": depth, "maskcrop": depth > 0}.items():
                    Image.fromarray(image).save(directory / f"{name}_{instance}_{recording}_{number}_{kind}.png")
    return root


def format_voc_annotation(*objects):
    """Each object has a part, whose name and box come first and are not the object's."""
    format_box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format
    part = f"<part><name>hand</name>{format_box(1, 1, 2, 2)}</part>"
    elements = [
        f"<object>{part}<name>{name}</name><difficult>{difficult}</difficult>{format_box(*edges)}</object>"
        for name, *edges, difficult in objects
    ]
    return f"<annotation>{''.join(elements)}</annotation>"


def format_kitti_line(kind, *edges):
    return f"{kind} 0.00 0 -1.57 {' '.join(map(str, edges))} 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n"


def write_scene(path, number):
    """Write dark noise with one red or blue square, and return the square's edges."""
    rng = np.random.default_rng(number)
    pixels = rng.integers(0, 60, (60, 90, 3), np.uint8)
    left, top, side = rng.integers(5, 50), rng.integers(5, 25), rng.integers(20, 32)
    pixels[top : top + side, left : left + side, 2 * (number % 2)] = 250
    write_image(path, pixels)
    return left, top, left + side, top + side


def write_voc(year):
    """Twelve images, with cats and dogs alternating. The last two are in val.txt."""
    names = [f"2012_{number:02}" for number in range(12)]
    for number, name in enumerate(names):
        left, top, right, bottom = write_scene(year / f"JPEGImages/{name}.jpg", number)
        annotation = format_voc_annotation((["cat", "dog"][number % 2], left + 1, top + 1, right, bottom, 0))
        write_text(year / f"Annotations/{name}.xml", annotation)
    write_text(year / "ImageSets/Main/trainval.txt", "\n".join(names))
    write_text(year / "ImageSets/Main/val.txt", "\n".join(names[-2:]))
    return year


def write_kitti(root, count=12):
    for number in range(count):
        edges = write_scene(root / f"training/image_2/{number:06}.png", number)
        line = format_kitti_line(["Car", "Cyclist"][number % 2], *edges)
        write_text(root / f"training/label_2/{number:06}.txt", line)
    return root
