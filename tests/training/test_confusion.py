from collections import Counter

import numpy as np

from bitfold.training.confusion import Confusion
from bitfold.training.evaluate import confusion_matrix


def test_metrics_equal_a_direct_count():
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(size=(200, 4)), rng.integers(3, size=200)
    result = Confusion(confusion_matrix(scores, labels), list("abcd")).to_json()
    pairs = Counter(zip(labels.tolist(), (row.index(max(row)) for row in scores.tolist()), strict=True))
    assert result["test_confusion"] == [[pairs[label, predicted] for predicted in range(4)] for label in range(4)]
    assert result["test_accuracy"] == sum(pairs[label, label] for label in range(4)) / 200
    recalls = [pairs[label, label] / labels.tolist().count(label) for label in range(3)]
    assert result["test_class_accuracy"] == [*recalls, None]


def test_tie_goes_to_the_lowest_class():
    scores = np.array([[-5, -2, -9], [4, 1, 4], [0, 3, 3]], np.float32)
    assert confusion_matrix(scores, np.array([1, 2, 2])).tolist() == [[0, 0, 0], [0, 1, 0], [1, 1, 0]]
