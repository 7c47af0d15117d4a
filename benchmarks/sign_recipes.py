"""Trains the ten-class sign network by each recipe for equally many epochs, and prints the results as Markdown."""

import json
from pathlib import Path

import typer

from bitfold.commands.train import train

RUNS = {
    "float": {"recipe": "signs", "weight_bits": 32, "activation_bits": 32},
    "float_thesis": {"recipe": "signs_thesis"},
    "w1a8_thesis": {"recipe": "signs_thesis_w1a8"},
    "w1a1": {"recipe": "signs"},
    "w1a1_no_teacher": {"recipe": "signs", "assignments": ["teacher_epochs=0"]},
    "w1a1_adam": {"recipe": "signs_adam"},
    "w1a1_thesis": {"recipe": "signs_thesis_w1a1"},
}


def main(gtsrb: Path, gtsdb: Path, runs: Path = Path("runs/recipes"), epochs: int = 3) -> None:
    lines = ["| Run | Validation | Test | CPU seconds an epoch |", "|---|--:|--:|--:|"]
    for name, options in RUNS.items():
        train(gtsrb=gtsrb, gtsdb=gtsdb, run_dir=runs / name, epochs=epochs, **options)
        metrics = json.loads((runs / name / "metrics.json").read_text())
        validation = max(epoch["validation_accuracy"] for epoch in metrics["epochs"])
        seconds = sum(epoch["cpu_seconds"] for epoch in metrics["epochs"]) / epochs
        lines.append(f"| {name} | {validation:.2%} | {metrics['test_accuracy']:.2%} | {seconds:.0f} |")
    print("\n".join(lines))


if __name__ == "__main__":
    typer.run(main)
