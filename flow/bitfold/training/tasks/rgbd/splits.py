"""The protocols that split RGB-D frames. The key `split` says what each class is tested on.

random: a quarter of its frames, as in the paper. instance: one of its objects. frames: the end of each recording.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from bitfold.runtime.errors import BitfoldError
from bitfold.training.fingerprints import Fingerprints
from bitfold.training.splitting import HOLDOUT_FRACTION, Mask, Split, assign_splits, hash_key, select_holdout
from bitfold.training.tasks.rgbd.washington import Frame

# The paper's test fraction. The validation fraction is of the frames that remain.
FRACTIONS = {Split.TEST: 0.25, Split.VALIDATION: HOLDOUT_FRACTION}


def split_frames(frames: Sequence[Frame], fingerprints: Fingerprints, protocol: str, seed: int) -> NDArray[np.int64]:
    """Return the `Split` of each frame. A split that the user's directories give is kept."""
    classes, labels = np.unique([frame.category for frame in frames], return_inverse=True)

    def select_frames(split: Split, indices: NDArray[np.int64], groups: NDArray[np.str_]) -> Mask:
        candidates = [frames[index] for index in indices.tolist()]
        if protocol == "frames":
            return _select_recording_ends(candidates, FRACTIONS[split])
        if protocol == "instance" and split == Split.TEST:
            return _select_instances(candidates, seed)
        return select_holdout(groups, labels[indices], split, FRACTIONS[split], seed)

    keys, given_splits = [frame.key for frame in frames], [frame.given_split for frame in frames]
    splits = assign_splits(keys, fingerprints, labels, given_splits, classes.tolist(), select_frames)
    if Split.VALIDATION not in splits:
        raise BitfoldError("Too few frames remain to hold any out for validation. Give each instance 2 or more.")
    return splits


def split_legacy_frames(frames: Sequence[Frame], protocol: str, seed: int) -> NDArray[np.int64]:
    """Return the `Split` of each of the sorted `frames`, as version 0.3 assigned it."""
    rng = np.random.default_rng(seed)
    splits: dict[Frame, Split] = {}
    for members in _group_frames(frames, lambda frame: frame.category):
        if protocol == "frames":
            members = _interleave_recordings(members)
        else:
            members = [members[index] for index in rng.permutation(len(members))]
        tested = []
        if protocol != "instance":
            tested = _take_last(members, FRACTIONS[Split.TEST])
        elif len(instances := sorted({frame.instance for frame in members})) > 1:
            tested_instance = instances[rng.integers(len(instances))]
            tested = [frame for frame in members if frame.instance == tested_instance]
        splits |= dict.fromkeys(tested, Split.TEST)
        remaining = [frame for frame in members if frame not in splits]
        splits |= dict.fromkeys(_take_last(remaining, FRACTIONS[Split.VALIDATION]), Split.VALIDATION)
    assigned = np.array([splits.get(frame, Split.TRAINING) for frame in frames], np.int64)
    if Split.TEST not in assigned or Split.VALIDATION not in assigned:
        raise BitfoldError("The frames are too few to be the data of this run. Restore them, or start a new run.")
    return assigned


def _select_instances(frames: Sequence[Frame], seed: int) -> Mask:
    """Select the instance with the lowest hash in each class that has several."""
    selected, untested = set(), []
    for members in _group_frames(frames, lambda frame: frame.category):
        category, instances = members[0].category, {frame.instance for frame in members}
        if len(instances) > 1:
            selected.add((category, min(instances, key=lambda name: hash_key(f"{category}/{name}", str(seed)))))
        else:
            untested.append(category)
    if not selected:
        raise BitfoldError(
            "A split by instance needs classes with 2 or more instance directories. Use --set split=frames."
        )
    if untested:
        names = ", ".join(untested)
        print(f"warning: These classes have one instance, and are trained on but not tested: {names}.", file=sys.stderr)
    return np.array([(frame.category, frame.instance) in selected for frame in frames])


def _select_recording_ends(frames: Sequence[Frame], fraction: float) -> Mask:
    distinct = {frame.key: frame for frame in frames}.values()
    selected_keys = {
        frame.key
        for members in _group_frames(distinct, lambda frame: frame.category)
        for frame in _take_last(_interleave_recordings(members), fraction)
    }
    return np.array([frame.key in selected_keys for frame in frames])


def _group_frames(frames: Iterable[Frame], get_key: Callable[[Frame], object]) -> list[list[Frame]]:
    groups = defaultdict(list)
    for frame in frames:
        groups[get_key(frame)].append(frame)
    return list(groups.values())


def _interleave_recordings(frames: Sequence[Frame]) -> list[Frame]:
    """Sort frames by their relative position within their own recording."""
    recordings = _group_frames(frames, lambda frame: (frame.instance, frame.recording))
    positions = [((index + 0.5) / len(group), frame) for group in recordings for index, frame in enumerate(group)]
    return [frame for _, frame in sorted(positions)]


def _take_last(frames: list[Frame], fraction: float) -> list[Frame]:
    """Return the last `fraction` of `frames`: at least one, but never the first."""
    return frames[max(1, len(frames) - max(1, round(fraction * len(frames)))) :]
