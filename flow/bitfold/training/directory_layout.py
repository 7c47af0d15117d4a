"""Lists the image files of a data directory, and decides which subdirectories are splits and which are classes.

    ROOT/CLASS/...                          no splits
    ROOT/train/CLASS/..., ROOT/val/CLASS/   splits, under any of their usual names

A layout that could be read both ways is refused.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from bitfold.common.output_directory import MANIFEST, RESULTS_MANIFEST
from bitfold.common.user_files import suggest_name
from bitfold.runtime.errors import BitfoldError
from bitfold.runtime.pictures import IMAGE_SUFFIXES
from bitfold.training.outputs import CHECKPOINT_FILE, EVALUATION_FILE, PLOT_FILES
from bitfold.training.splitting import Split

MAX_DEPTH = 64
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trn", "trainval"), Split.TRAINING),
    **dict.fromkeys(("val", "valid", "validate", "validating", "validation", "dev"), Split.VALIDATION),
    **dict.fromkeys(("test", "testing", "tst", "eval", "evaluation", "holdout", "heldout"), Split.TEST),
}
_FILLER = r"(?:data|sets?|images?|imgs?|photos?|pics?|files?|samples?|frames?|split|dir|folder|final|\d)*"
_SPLIT_NAME = re.compile(rf"{_FILLER}({'|'.join(_SPLIT_WORDS)}){_FILLER}")
_PLAUSIBLE_CLASS_NAMES = {"train", "valid"}  # a vehicle, and the opposite of "invalid"
_SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found"}
# A directory with one of these files holds the output of a bitfold command.
_OUTPUT_MARKERS = {"run.lock", CHECKPOINT_FILE, EVALUATION_FILE, MANIFEST, RESULTS_MANIFEST}
_LAYOUT_HELP = "Arrange the data as ROOT/CLASS/, or as ROOT/train/CLASS/ with ROOT/val/CLASS/ and ROOT/test/CLASS/."


@dataclass
class Listing:
    """The files below `root`. `skipped` maps a reason to the paths that were skipped for it."""

    root: Path
    images: list[Path] = field(default_factory=list)
    subdirectories: dict[Path, list[Path]] = field(default_factory=dict)
    skipped: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))

    def report_skipped(self) -> None:
        for reason, paths in self.skipped.items():
            if paths:
                print(f"Skipped {len(paths):,} {reason}, such as {paths[0]}.")

    def skip_unreadable(self, path: Path, error: Exception) -> None:
        print(f"warning: {error}", file=sys.stderr)
        self.skipped["unreadable image file(s)"].append(path)


class SampleFile(NamedTuple):
    path: Path
    split: Split
    class_directory: Path

    @property
    def relative_path(self) -> Path:
        """The path from the class directory's name onwards."""
        return self.path.relative_to(self.class_directory.parent)


@dataclass(frozen=True)
class Layout:
    files: list[SampleFile]
    class_directories: dict[Split, list[Path]]  # including the empty ones
    has_splits: bool

    def get_training_classes(self, root: Path, files: Iterable[SampleFile]) -> list[str]:
        """Return the sorted class names, after checking that each has one of `files` for training."""
        if Split.TRAINING not in self.class_directories:
            raise BitfoldError(f"{root} has no training directory. {_LAYOUT_HELP}")
        directories = self.class_directories[Split.TRAINING]
        classes = sorted({directory.name for directory in directories})
        if len(classes) < 2:
            raise BitfoldError(
                f"{root} has {len(classes)} class directories, and training needs 2 or more classes. {_LAYOUT_HELP}"
            )
        present = {file.class_directory.name for file in files if file.split == Split.TRAINING}
        if empty := next((directory for directory in directories if directory.name not in present), None):
            raise BitfoldError(
                f"The class '{empty.name}' has no readable images in {empty}. Add some, or move the directory out of "
                f"{root}."
            )
        return classes


def list_images(root: Path) -> Listing:
    """List `root` recursively and in order, through symbolic links, without hidden files and bitfold's own output."""
    listing = Listing(root)
    visited_links: set[Path] = set()

    def visit(directory: Path, ancestors: list[Path]) -> bool:
        """Return whether `directory` is data. It is not if it has no images and contains a command's output."""
        if len(ancestors) > MAX_DEPTH:
            raise BitfoldError(f"{directory} is nested more than {MAX_DEPTH} levels deep. Flatten the directories.")
        entries, image_count = sorted(directory.iterdir()), len(listing.images)
        names = {entry.name for entry in entries}
        if "detections.json" in names and directory != root:  # its images are copies with boxes drawn on them
            listing.skipped["output directory(s) of `bitfold detect`"].append(directory)
            return False
        has_output = is_output = not names.isdisjoint(_OUTPUT_MARKERS)
        children = listing.subdirectories[directory] = []
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_NAMES:
                if not is_output:
                    listing.skipped["hidden file(s) or directory(s)"].append(entry)
            elif entry.is_dir():
                target = entry.resolve()
                if target in visited_links or any(ancestor.is_relative_to(target) for ancestor in ancestors):
                    listing.skipped["link(s) to a directory that is already listed"].append(entry)
                    continue
                if entry.is_symlink():
                    visited_links.add(target)
                if visit(entry, [*ancestors, target]):
                    children.append(entry)
                else:
                    has_output = True
            elif entry.suffix.lower() in IMAGE_SUFFIXES and not (is_output and entry.name in PLOT_FILES):
                listing.images.append(entry)
            elif not is_output:
                listing.skipped["file(s) that are not of a known image type"].append(entry)
        return len(listing.images) > image_count or not (has_output or directory.name == "runs")

    visit(root, [root.resolve()])
    return listing


def resolve_layout(listing: Listing, root: Path, paths: Sequence[Path], known_classes: Collection[str] = ()) -> Layout:
    """Assign each of `paths` below `root` to a split and a class. `known_classes` are those of a trained model."""
    directories = listing.subdirectories[root]
    paths_by_directory = _group_by_subdirectory(root, paths)
    populated = [directory for directory in directories if directory in paths_by_directory]
    are_known_classes = {directory.name.lower() for directory in populated} <= {name.lower() for name in known_classes}
    splits = {} if are_known_classes else _find_split_directories(listing, root, paths_by_directory)
    if splits:
        _skip_other_directories(listing, splits, {d: paths_by_directory[d] for d in populated if d not in splits})
    else:
        _refuse_splits_inside_classes(listing, populated)

    files: list[SampleFile] = []
    class_directories: dict[Split, list[Path]] = defaultdict(list)
    stray_paths = listing.skipped["image file(s) outside the class directories"]
    if splits:
        stray_paths += paths_by_directory[root]
    for directory, split in (splits or {root: Split.TRAINING}).items():
        members = paths_by_directory[directory] if splits else paths
        if splits and [child.name for child in listing.subdirectories[directory]] == [directory.name]:
            directory /= directory.name  # an archive that was unpacked into a directory of its own name
        paths_by_class = _group_by_subdirectory(directory, members)
        stray_paths += paths_by_class.pop(directory, [])
        class_directories[split] += listing.subdirectories[directory]
        files += [SampleFile(path, split, parent) for parent, group in paths_by_class.items() for path in group]
    return Layout(files, dict(class_directories), bool(splits))


def find_labels(files: Iterable[SampleFile], classes: Sequence[str]) -> list[int]:
    """Return each file's index in `classes`. Letter case counts only where two classes differ in nothing else."""
    labels = {name.lower(): label for label, name in enumerate(classes)}
    labels |= {name: label for label, name in enumerate(classes)}

    def find_label(directory: Path) -> int:
        label = labels.get(directory.name, labels.get(directory.name.lower()))
        if label is None:
            raise BitfoldError(
                f"{directory} is not one of the model's classes. {suggest_name(directory.name, classes)}"
            )
        return label

    return [find_label(file.class_directory) for file in files]


def parse_split_name(name: str) -> Split | None:
    """Return the split that a name such as "Training Set", "val2017" or "test_images" stands for."""
    match = _SPLIT_NAME.fullmatch(re.sub(r"[\W_]", "", name.lower()))
    return _SPLIT_WORDS[match[1]] if match else None


def _group_by_subdirectory(directory: Path, paths: Iterable[Path]) -> dict[Path, list[Path]]:
    """Group by the subdirectory of `directory` that holds each path. The remaining paths are under `directory`."""
    depth, groups = len(directory.parts), defaultdict(list)
    for path in paths:
        parts = path.parts
        is_nested = len(parts) > depth + 1 and parts[:depth] == directory.parts
        groups[parts[depth] if is_nested else ""].append(path)
    return defaultdict(list, {directory / name: group for name, group in groups.items()})


def _find_split_names(directories: Iterable[Path]) -> dict[Path, Split]:
    """Names with other words count only in sets: "seg_train" beside "seg_test", but not "test_tube" alone."""
    splits: dict[Path, Split] = {}
    by_remainder: dict[str, dict[Path, Split]] = defaultdict(dict)
    for directory in directories:
        if (split := parse_split_name(directory.name)) is not None:
            splits[directory] = split
        words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", directory.name).lower())
        for word in _SPLIT_WORDS.keys() & words:
            by_remainder[" ".join(other for other in words if other != word)][directory] = _SPLIT_WORDS[word]
    for group in by_remainder.values():
        if len(set(group.values())) > 1:
            splits |= group
    return dict(sorted(splits.items()))


def _find_split_directories(listing: Listing, root: Path, paths: dict[Path, list[Path]]) -> dict[Path, Split]:
    splits = _find_split_names(directory for directory in listing.subdirectories[root] if directory in paths)
    flat = [directory for directory in splits if all(path.parent == directory for path in paths[directory])]
    if len(splits) == len(flat) == 1 and flat[0].name.lower() in _PLAUSIBLE_CLASS_NAMES:
        return {}
    if flat:
        directory = min(flat, key=lambda directory: directory.name.lower() in _PLAUSIBLE_CLASS_NAMES)
        raise BitfoldError(
            f"{directory} is named like a split, but its images are not in class directories. Sort them into "
            f"{directory / 'CLASS'}, or move the directory out of {root}. If '{directory.name}' is a class, move all "
            f"class directories into {root / 'train'}."
        )
    return splits


def _skip_other_directories(listing: Listing, splits: dict[Path, Split], others: dict[Path, list[Path]]) -> None:
    """Skip directories beside the splits, such as unlabelled images, unless they may be classes or further splits."""
    classes = {child.name.lower() for directory in splits for child in listing.subdirectories[directory]}
    for directory, paths in others.items():
        children = {child.name.lower() for child in listing.subdirectories[directory]}
        if len(set(splits.values())) < 2 or classes & children:
            split_directory = next(iter(splits))
            raise BitfoldError(
                f"{split_directory} is named like a split, but '{directory.name}' beside it is not, so the classes "
                f"are ambiguous. If both are classes, move all class directories into a new directory "
                f"{directory.parent / 'train'}. Otherwise rename '{directory.name}' to val or test, or move it away."
            )
        listing.skipped["image file(s) outside the split directories"] += paths


def _refuse_splits_inside_classes(listing: Listing, directories: list[Path]) -> None:
    for directory in directories:
        children = listing.subdirectories[directory]
        if len(set(_find_split_names(children).values())) > 1:
            raise BitfoldError(
                f"{directory} is read as a class, but holds the splits {', '.join(child.name for child in children)}. "
                f"If it is the whole data set, give --data {directory}. {_LAYOUT_HELP}"
            )
