"""Recipes of several stages, and the command on each bundled model's card."""

import json
import re
import shlex

import onnx
import pytest

from bitfold.common.bundled_models import MODELS_DIRECTORY
from bitfold.runtime.errors import BitfoldError
from bitfold.training import stage_runner
from bitfold.training.tasks import load_stages
from training import datasets

SHARED = {"task": "images", "size": 8, "epochs": 1, "batch_size": 8}
STAGES = [
    {"name": "First", "seed": 3},
    {"name": "float", "start_from": "first", "weight_bits": 32, "activation_bits": 32},
    {"start_from": "first", "teacher": "float", "learning_rate": 0.001},
]


def write_recipe(path, **keys):
    path.write_text(json.dumps(SHARED | keys))
    return str(path)


def test_stages_give_the_same_file_as_separate_commands_and_resume(run_command, tmp_path, capsys):
    datasets.write_noise_classes(tmp_path / "data", 12)

    def train(recipe, run_name, *options):
        return run_command("train", recipe, "--data", tmp_path / "data", "--run-dir", tmp_path / run_name, *options)

    single, staged = write_recipe(tmp_path / "single.json"), write_recipe(tmp_path / "staged.json", stages=STAGES)
    start_from = "--start-from", tmp_path / "first"
    assert train(single, "first", "--seed", 3) is None
    assert train(single, "float", *start_from, "--weight-bits", 32, "--activation-bits", 32) is None
    assert train(single, "last", *start_from, "--teacher", tmp_path / "float", "--learning-rate", 0.001) is None
    assert train(staged, "staged") is None
    [expected] = (tmp_path / "last").glob("*.onnx")
    assert (tmp_path / "staged" / expected.name).read_bytes() == expected.read_bytes()

    capsys.readouterr()
    (tmp_path / "staged/checkpoint.pt").unlink()
    assert train(staged, "staged") is None
    assert capsys.readouterr().out.count("Epoch 1 of 1") == 1
    assert (tmp_path / "staged" / expected.name).read_bytes() == expected.read_bytes()

    assert "belongs to a run with other settings" in train(staged, "first")
    assert not (tmp_path / "first/stages").exists()


def test_options_override_every_stage_but_not_its_bit_widths(tmp_path):
    stages = load_stages(write_recipe(tmp_path / "mine.json", stages=STAGES), {"weight_bits": 2}, ["seed=9"])
    assert [(x.recipe.weight_bits, x.recipe.seed) for x in stages] == [(2, 9), (32, 9), (2, 9)]


def test_null_stages_count_as_absent(tmp_path):
    assert len(load_stages(write_recipe(tmp_path / "mine.json", stages=None), {})) == 1


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([], "'stages' must be a list of 1 to 32"),
        ({"first": {}}, "'stages' must be a list"),
        ([{"name": None}, {}], "stage 1 needs a 'name'"),
        ([{"name": "../a"}, {}], "stage 1 needs a 'name'"),
        ([{"name": "a"}, {"name": "A"}, {}], "stage 2 needs a 'name'"),
        ([{"name": "a", "teacher": "b"}, {"name": "b"}, {}], "stage 1: the key 'teacher' names a stage that has not"),
        ([{"name": "a"}, {"epoch": 2}], "stage 2: the key 'epoch' is unknown"),
        ([{"name": "a", "stages": [{}]}, {}], "stage 1: the key 'stages' is unknown"),
    ],
)
def test_a_bad_stage_is_named(stages, message, tmp_path):
    with pytest.raises(BitfoldError, match=message):
        load_stages(write_recipe(tmp_path / "mine.json", stages=stages), {})


@pytest.mark.parametrize("path", sorted(MODELS_DIRECTORY.glob("*.onnx")), ids=lambda path: path.stem)
def test_card_has_one_command_with_the_settings_that_the_model_records(path, run_command, monkeypatch, tmp_path):
    [command] = re.findall(r"(?m)^(?:\w+=\w+ )?bitfold (train .*)", path.with_suffix(".md").read_text())
    stages = []
    monkeypatch.setattr(stage_runner, "train_stages", lambda loaded, _directory: stages.extend(loaded))
    assert run_command(*shlex.split(command), "--run-dir", tmp_path) is None

    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert json.loads(metadata["bitfold.recipe"]).items() <= stages[-1].recipe.settings.items()
