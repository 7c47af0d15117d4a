import numpy as np
import pytest

from bitfold.training.rejection import RejectionMetrics, calibrate_threshold


@pytest.mark.parametrize(("validation_count", "expected_rate"), [(199, 0.05), (9, 0.1)])
def test_new_frames_are_rejected_at_the_calibrated_rate(validation_count, expected_rate):
    rng, rates = np.random.default_rng(0), []
    for _ in range(300):
        threshold = calibrate_threshold(3 * rng.normal(size=(validation_count, 5)), 0.05)
        powers = np.exp(3 * rng.normal(size=(200, 5)))
        rates.append(np.mean(powers.max(1) / powers.sum(1) < threshold))
    assert np.mean(rates) == pytest.approx(expected_rate, rel=0.15)


def test_accuracy_counts_only_the_accepted_frames():
    scores, labels = np.array([[9, 0], [0, 9], [9, 0], [0.1, 0]]), np.array([0, 1, 1, 0])
    assert RejectionMetrics.from_scores(scores, labels, 0.9) == RejectionMetrics(0.9, 1 / 4, 2 / 3)
    assert RejectionMetrics.from_scores(scores, labels, 1).test_accepted_accuracy is None
