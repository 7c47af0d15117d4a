"""Trains a recipe's stages in order. A finished stage is not trained again, so the same command resumes the run."""

from collections.abc import Sequence
from contextlib import nullcontext

from rich.console import Console

from bitfold.training.model_loader import load_model
from bitfold.training.run_directory import Run, RunDirectory
from bitfold.training.stages import get_stage_directory
from bitfold.training.tasks import Stage


def train_stages(stages: Sequence[Stage], directory: RunDirectory) -> None:
    """The caller holds the lock of `directory`."""
    console = Console(markup=False, highlight=False, soft_wrap=True)
    if len(stages) > 1:  # another run's directory is refused now, and not after the earlier stages
        directory.find_checkpoint(stages[-1].recipe.settings)
    for number, stage in enumerate(stages, start=1):
        if len(stages) > 1:
            console.print(f"Stage {number} of {len(stages)}")
        stage_directory = RunDirectory(get_stage_directory(directory.path, stage.name))
        with stage_directory.acquire_lock() if stage.name else nullcontext():
            stage.task.train(stage.resolve_recipe(directory.path), Run(stage_directory, console, load_model))
