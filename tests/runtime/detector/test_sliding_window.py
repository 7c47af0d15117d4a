import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bitfold.runtime.detector.sliding_window import SlidingWindow
from bitfold.runtime.detector.tiling import plan_frames
from bitfold.runtime.host import Port

CLASSES = ["red", "blue", "background"]
SETTINGS = {"window": 12, "stride": 2, "object_size": 8, "min_size": 8, "threshold": 0.6, "neighbours": 1}
ONE_LEVEL = {"min_size": 8 / 2**0.25, "max_size": 8}  # at the image's own scale


class RandomClassifier:
    """Hardware of a fixed size, with scores that depend on every pixel of a window."""

    def __init__(self, height, width, window=12, stride=2):
        self._weights, self._stride = np.random.default_rng(0).integers(-3, 4, (3, 3, window, window)), stride
        self.inputs = [Port("image", (3, height, width))]
        self.outputs = [Port("scores", self.compute_scores(np.zeros((1, 3, height, width))).shape[1:])]

    def compute_scores(self, frames):
        windows = np.lib.stride_tricks.sliding_window_view(frames - 128.0, self._weights.shape[2:], (2, 3))
        return np.einsum("ncyxij,kcij->nkyx", windows[:, :, :: self._stride, :: self._stride], self._weights) / 2048

    def run(self, inputs):
        assert inputs[0].shape[1:] == self.inputs[0].shape
        return (self.compute_scores(inputs[0]),)


def create_detector(engine, **overrides):
    return SlidingWindow(lambda shape: engine, CLASSES, **SETTINGS | overrides)


def generate_noise(height, width):
    return np.random.default_rng([height, width]).integers(256, size=(height, width, 3), dtype=np.uint8)


@settings(max_examples=25)
@given(*[st.integers(0, 25)] * 2, *[st.integers(1, 50)] * 2, st.sampled_from([(12, 2), (12, 5), (9, 4)]))
def test_windows_are_independent_of_frame_size(extra_rows, extra_columns, height, width, geometry):
    window, stride = geometry
    engines = [RandomClassifier(window + y, window + x, *geometry) for y, x in [(extra_rows, extra_columns), (60, 60)]]
    tiled, whole = (
        create_detector(x, window=window, stride=stride).classify_windows(generate_noise(height, width))
        for x in engines
    )
    np.testing.assert_array_equal(tiled.neighbours, whole.neighbours)
    for field, values in vars(whole.boxes).items():
        np.testing.assert_array_equal(getattr(tiled.boxes, field), values)


def test_scores_and_neighbours_match_untiled_score_map():
    image, engine = generate_noise(41, 50), RandomClassifier(20, 25)
    padded = np.pad(image, [(2, 2), (2, 2), (0, 0)], "edge").transpose(2, 0, 1)
    exponentials = np.exp(engine.compute_scores(padded[None])[0])
    probabilities = exponentials / exponentials.sum(0)
    labels = probabilities.argmax(0)
    positions = np.argwhere(labels != 2)
    neighbour_counts = [
        (labels[max(0, y - 1) : y + 2, max(0, x - 1) : x + 2] == labels[y, x]).sum() for y, x in positions
    ]

    windows = create_detector(engine, **ONE_LEVEL).classify_windows(image)
    np.testing.assert_allclose(windows.boxes.edges, [[2 * x, 2 * y, 2 * x + 8, 2 * y + 8] for y, x in positions])
    np.testing.assert_allclose(windows.boxes.scores, probabilities.max(0)[labels != 2], 1e-6)
    assert windows.neighbours.tolist() == neighbour_counts
    for threshold, neighbours in [(0, 1), (0.8, 1), (0, 4), (0.8, 4)]:
        passing = (probabilities.max(0)[labels != 2] >= threshold) & (np.array(neighbour_counts) >= neighbours)
        assert len(windows.filter_and_merge(threshold, neighbours, overlap=1)) == passing.sum() > 0


def test_small_levels_share_frames():
    grids = [(round(228 / 2 ** (level / 2)), round(400 / 2 ** (level / 2))) for level in range(10)]
    lower_bound = sum(rows * columns for rows, columns in grids) / (113 * 153)
    assert len(plan_frames(grids, (113, 153), gap=7)) < 1.25 * lower_bound
