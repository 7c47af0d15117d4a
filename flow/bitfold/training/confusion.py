"""A classifier's results, as numbers, a table and plots."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from rich import box
from rich.table import Column, Table

from bitfold.training.outputs import PLOT_FILES, FileWriter

MAX_NAMED_CLASSES = 100  # beyond this, the plots show class indices and no cell values
INCHES_PER_CLASS = 0.3
MAX_MATRIX_WIDTH = 56  # characters, which leaves room for the class names in 80 columns
MAX_LISTED_ERRORS = 10


@dataclass(frozen=True)
class Confusion:
    counts: NDArray[np.int64]  # indexed by [true class, predicted class]
    classes: list[str]

    @classmethod
    def from_predictions(cls, predicted: NDArray[np.int64], labels: NDArray[np.int64], classes: list[str]) -> Self:
        return cls(count_confusions(predicted, labels, len(classes)), classes)

    @property
    def accuracy(self) -> float:
        return float(self.counts.trace() / self.counts.sum())

    @property
    def row_fractions(self) -> NDArray[np.float64]:
        """Each row divided by its sum: NaN for a class with no images."""
        with np.errstate(invalid="ignore"):
            return self.counts / self.counts.sum(axis=1, keepdims=True)

    def to_json(self) -> dict[str, Any]:
        recalls = self.row_fractions.diagonal().tolist()
        return {
            "test_images": int(self.counts.sum()),
            "test_accuracy": self.accuracy,
            "classes": self.classes,
            "test_class_accuracy": [None if np.isnan(recall) else recall for recall in recalls],
            "test_confusion": self.counts.tolist(),
        }

    def create_matrix_table(self) -> Table:
        """Return the confusion matrix or, if it is too wide for a terminal, its largest errors."""
        class_count, cell_width = len(self.classes), len(str(max(self.counts.max(), len(self.classes) - 1)))
        if class_count * (cell_width + 1) <= MAX_MATRIX_WIDTH:
            columns = (Column(str(index), justify="right", min_width=cell_width) for index in range(class_count))
            table = Table("True \\ predicted", *columns, title="Confusion matrix", box=box.SIMPLE_HEAD, padding=0)
            for index, (name, row) in enumerate(zip(self.classes, self.counts.tolist(), strict=True)):
                table.add_row(f"{index} {name}", *(str(count or ".") for count in row))
            return table
        errors = self.counts * ~np.eye(class_count, dtype=bool)
        table = Table("True class", "Predicted class", Column("Images", justify="right"), title="Largest confusions")
        order = np.argsort(-errors, axis=None, kind="stable").tolist()
        for index in order[: min(MAX_LISTED_ERRORS, int(np.count_nonzero(errors)))]:
            label, predicted = divmod(index, class_count)
            table.add_row(self.classes[label], self.classes[predicted], f"{errors[label, predicted]:,}")
        return table

    def create_plot_writers(self) -> dict[str, FileWriter]:
        """Draw the class accuracies and the confusion matrix, and return a writer for each of `PLOT_FILES`."""
        from matplotlib.colors import PowerNorm
        from matplotlib.figure import Figure

        class_count, percentages = len(self.classes), 100 * self.row_fractions
        side = 4 + INCHES_PER_CLASS * min(class_count, MAX_NAMED_CLASSES)
        figures = [Figure(size, layout="constrained") for size in ((7, side - 2), (side, side))]
        bars, grid = (figure.add_subplot() for figure in figures)
        bars.bar_label(bars.barh(range(class_count), percentages.diagonal()), fmt="%.1f", padding=-34, color="white")
        bars.axvline(100 * self.accuracy, color="tab:orange")
        bars.set(title=f"Accuracy: {self.accuracy:.2%} of {self.counts.sum():,} images", xlabel="%", xlim=(0, 100))
        bars.set_ylim(class_count - 0.5, -0.5)

        grid.imshow(percentages, cmap="Blues", norm=PowerNorm(0.4, 0, 100))  # so that rare confusions are visible
        grid.set(title="% of each true class", xlabel="Predicted class", ylabel="True class")
        if class_count <= MAX_NAMED_CLASSES:
            for axis, rotation in ((bars.yaxis, 0), (grid.yaxis, 0), (grid.xaxis, 90)):
                axis.set_ticks(range(class_count), self.classes, rotation=rotation, parse_math=False)
            for row, column in np.argwhere(percentages >= 0.05).tolist():
                percentage = percentages[row, column]
                colour = "white" if percentage > 30 else "black"
                grid.text(column, row, f"{percentage:.1f}", ha="center", va="center", fontsize=7, color=colour)
        return {name: figure.savefig for name, figure in zip(PLOT_FILES, figures, strict=True)}


def count_confusions(predicted: NDArray[np.int64], labels: NDArray[np.int64], class_count: int) -> NDArray[np.int64]:
    """Return counts indexed by [true class, predicted class]."""
    return np.bincount(labels * class_count + predicted, minlength=class_count**2).reshape(class_count, class_count)


def create_accuracy_table(confusions: Mapping[str, Confusion]) -> Table:
    """Return each class's accuracy on each engine. For one engine, the table also counts the errors."""
    first, is_single = next(iter(confusions.values())), len(confusions) == 1
    titles = ("Test images", *(("Wrong", "Accuracy") if is_single else confusions))
    table = Table("Class", *(Column(title, justify="right") for title in titles))
    totals = [*first.counts.sum(axis=1), first.counts.sum()]
    correct_counts = np.transpose([[*x.counts.diagonal(), x.counts.trace()] for x in confusions.values()])
    for name, total, counts in zip([*first.classes, "all"], totals, correct_counts, strict=True):
        errors = [f"{total - counts[0]:,}"] if is_single else []
        table.add_row(name, f"{total:,}", *errors, *(f"{count / total:.2%}" if total else "-" for count in counts))
    return table
