"""KITTI's 2-D object benchmark. The labels of its own test set are not public."""

from pathlib import Path

from bitfold.common.user_files import suggest_name
from bitfold.runtime.boxes import Boxes
from bitfold.runtime.errors import BitfoldError
from bitfold.training.tasks.fire.scenes.scene import (
    ANY_CLASS,
    COUNTED,
    IGNORED,
    Scene,
    SceneSet,
    index_images_by_stem,
    parse_edges,
    read_lines,
    read_names,
    split_scenes,
)

CLASSES = ("car", "pedestrian", "cyclist")
# The score and label of each type. As in the benchmark, a van detected as a car is no error, and a truck is background.
_TYPES = {
    **{name: (COUNTED, label) for label, name in enumerate(CLASSES)},
    "van": (IGNORED, CLASSES.index("car")),
    "person_sitting": (IGNORED, CLASSES.index("pedestrian")),
    "dontcare": (IGNORED, ANY_CLASS),
    **dict.fromkeys(("truck", "tram", "misc")),
}
_FIELD_COUNT, _EDGES = 15, slice(4, 8)


def load_kitti(root: Path, is_legacy: bool) -> SceneSet:
    """Load the scenes. The test scenes are those of ImageSets/val.txt, if there is one."""
    directory = root if (root / "label_2").is_dir() else root / "training"
    images, labels = index_images_by_stem(directory / "image_2"), sorted(directory.glob("label_2/[!.]*.txt"))
    if not labels:
        raise BitfoldError(
            f"There are no labels in {directory / 'label_2'}. Unpack data_object_label_2.zip into {root}."
        )
    if missing := [path.stem for path in labels if path.stem not in images]:
        raise BitfoldError(
            f"{directory / 'image_2'} has no image '{missing[0]}'. Unpack data_object_image_2.zip again."
        )
    scenes = {path.stem: Scene(images[path.stem], _read_boxes(path)) for path in labels}

    listing = directory.parent / "ImageSets" / "val.txt"
    test_names = read_names(listing) if listing.exists() else []
    if unknown := [name for name in test_names if name not in scenes]:
        raise BitfoldError(f"{listing} lists '{unknown[0]}', which has no labels. Correct the list.")
    test = [scenes.pop(name) for name in test_names]
    return split_scenes(root, CLASSES, list(scenes.values()), test, is_legacy)


def _read_boxes(path: Path) -> Boxes:
    rows = []
    for line, words in read_lines(path):
        location, kind = f"{path}, line {line}", words[0].lower()
        if len(words) not in (_FIELD_COUNT, _FIELD_COUNT + 1):  # labelling tools add a score
            raise BitfoldError(f"{location} has {len(words)} fields. Give KITTI's {_FIELD_COUNT}, separated by spaces.")
        if kind not in _TYPES:
            raise BitfoldError(f"{location}: KITTI has no type '{words[0]}'. {suggest_name(kind, _TYPES)}")
        if score_and_label := _TYPES[kind]:
            rows.append([*parse_edges(words[_EDGES], location), *score_and_label])
    return Boxes.of(rows)
