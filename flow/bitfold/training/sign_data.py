"""The label sets of the traffic-sign models, as groupings of GTSRB's 43 sign ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitfold.training.gtsrb import SIGN_IDS, SIGN_NAMES
from bitfold.training.images import LabelledImages

# The thesis's table A.1, in class order. Its informational signs are all from BelgiumTS.
SIGN_IDS_BY_CLASS = {
    "warning": [11, *range(18, 32)],
    "prohibitory": [9, 10, 15, 16, 17],
    "mandatory": [*range(33, 41)],
    "informational": [],
    "end of restriction": [6, 32, 41, 42],
    "speed limit": [0, 1, 2, 3, 4, 5, 7, 8],
    "give way": [13],
    "stop": [14],
    "priority road": [12],
    "background": [],
}
CLASS_NAMES = list(SIGN_IDS_BY_CLASS)
BACKGROUND = CLASS_NAMES.index("background")


@dataclass(frozen=True)
class LabelSet:
    """`class_of` is indexed by GTSRB's sign id. Background, if there is any, is the last class."""

    classes: list[str]
    label_by_sign_id: list[int]

    @classmethod
    def from_groups(cls, groups: Mapping[str, Sequence[int]]) -> LabelSet:
        labels = {sign_id: label for label, sign_ids in enumerate(groups.values()) for sign_id in sign_ids}
        return cls(list(groups), [labels[sign_id] for sign_id in SIGN_IDS])

    @property
    def has_background(self) -> bool:
        return self.classes[-1] == "background"

    def relabel(self, signs: LabelledImages) -> LabelledImages:
        return replace(signs, labels=np.array(self.label_by_sign_id)[signs.labels])


LABEL_SETS = {  # by the number of classes
    10: LabelSet.from_groups(SIGN_IDS_BY_CLASS),
    2: LabelSet.from_groups({"sign": SIGN_IDS, "background": []}),
    43: LabelSet(SIGN_NAMES, list(SIGN_IDS)),
}
# The eight classes that German signs have, for the detectors that have no background class.
SIGN_GROUPS = LabelSet.from_groups({name: sign_ids for name, sign_ids in SIGN_IDS_BY_CLASS.items() if sign_ids})
in_ten_classes = LABEL_SETS[10].relabel
