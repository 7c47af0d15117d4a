"""Pascal VOC, of one year or several, and other data sets in its layout."""

from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from bitfold.runtime.boxes import Boxes
from bitfold.runtime.errors import BitfoldError
from bitfold.training.tasks.fire.scenes.scene import (
    COUNTED,
    IGNORED,
    Scene,
    SceneSet,
    index_images_by_stem,
    parse_edges,
    read_names,
    split_scenes,
)

CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)


class _Object(NamedTuple):
    edges: list[float]
    score: float
    name: str


_Annotated = dict[Path, list[_Object]]  # by image


def load_voc(root: Path, is_legacy: bool) -> SceneSet:
    """Load the scenes. Those for testing are listed in test.txt if their annotations exist, and else in val.txt."""
    years = [path.parent for depth in ("", "*/", "*/*/") for path in sorted(root.glob(f"{depth}Annotations/"))]
    if not years:
        raise BitfoldError(f"There is no Annotations directory in {root}. Give the directory that holds VOCdevkit.")
    labelled = [
        year
        for year in years
        if any(_get_annotation_path(year, name).is_file() for name in _read_image_set(year, "test"))
    ]
    test = _read_annotations({year: _read_image_set(year, "test" if labelled else "val") for year in labelled or years})
    training = _read_annotations({year: _list_training_names(year) for year in years})
    training = {image: objects for image, objects in training.items() if image not in test}

    names = {annotated_object.name for objects in (training | test).values() for annotated_object in objects}
    classes = CLASSES if names <= set(CLASSES) else sorted(names)
    labels = {name: label for label, name in enumerate(classes)}

    def create_scenes(annotated: _Annotated) -> list[Scene]:
        return [
            Scene(image, Boxes.of([[*edges, score, labels[name]] for edges, score, name in objects]))
            for image, objects in annotated.items()
        ]

    return split_scenes(root, classes, create_scenes(training), create_scenes(test), is_legacy)


def _list_training_names(year: Path) -> list[str]:
    if not (year / "ImageSets" / "Main").is_dir():
        return [path.stem for path in sorted(year.glob("Annotations/[!.]*.xml"))]
    return _read_image_set(year, "trainval") or _read_image_set(year, "train") + _read_image_set(year, "val")


def _read_image_set(year: Path, part: str) -> list[str]:
    path = year / "ImageSets" / "Main" / f"{part}.txt"
    return read_names(path) if path.exists() else []


def _get_annotation_path(year: Path, name: str) -> Path:
    return year / "Annotations" / f"{name}.xml"


def _read_annotations(names_by_year: dict[Path, list[str]]) -> _Annotated:
    annotated = {}
    for year, names in names_by_year.items():
        images = index_images_by_stem(year / "JPEGImages")
        for name in names:
            if name not in images:
                raise BitfoldError(f"{year / 'JPEGImages'} has no image '{name}'. Add it, or correct ImageSets/Main.")
            annotated[images[name]] = _read_objects(_get_annotation_path(year, name))
    return annotated


def _read_objects(path: Path) -> list[_Object]:
    try:
        annotation = ElementTree.parse(path).getroot()
    except (OSError, ElementTree.ParseError, ValueError, LookupError) as error:
        raise BitfoldError(f"Cannot read {path}: {error}. Correct it, or unpack the data set again.") from None
    if annotation.tag != "annotation":
        raise BitfoldError(f"{path} holds <{annotation.tag}>, not <annotation>. Save it in Pascal VOC's format.")
    objects = []
    for number, element in enumerate(annotation.findall("object"), start=1):
        location, name = f"{path}, object {number}", element.findtext("name", "").strip().lower()
        if not name:
            raise BitfoldError(f"{location} has no <name>. Add its class.")
        texts = (element.findtext(f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax"))
        left, top, right, bottom = parse_edges(texts, location)
        difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        # VOC's first pixel is number 1, and both edges are inside the box.
        objects.append(_Object([left - 1, top - 1, right, bottom], IGNORED if difficult else COUNTED, name))
    return objects
