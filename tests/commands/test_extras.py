import json
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions, version
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bitfold.builder import doctor
from bitfold.commands.cli import main
from bitfold.common import extras
from bitfold.runtime.errors import BitfoldError

OPTIONAL_MODULES = sorted({module for extra in extras.EXTRAS.values() for module in extra.modules})
CORE_INSTALL = f"""
import sys

class HideExtras:
    def find_spec(name, path, target=None):
        if name in {OPTIONAL_MODULES}:
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, HideExtras)
from bitfold.commands.cli import main
main()
"""


def test_each_extra_lists_the_modules_of_its_requirements():
    pyproject = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    declared, distributions = pyproject["project"]["optional-dependencies"], packages_distributions()
    assert extras.EXTRAS.keys() == declared.keys() - {"dev"}
    for name, extra in extras.EXTRAS.items():
        listed = {canonicalize_name(distributions[module][0]) for module in extra.modules}
        assert listed - {"distributed"} == {canonicalize_name(Requirement(x).name) for x in declared[name]} - {
            "bitfold"
        }


@pytest.mark.parametrize(
    ("arguments", "extra"), [(["train", "--data", "."], "train"), (["detect", "image.png"], "vision")]
)
def test_command_names_its_missing_extra(tmp_path, arguments, extra):
    (tmp_path / "image.png").touch()
    result = subprocess.run(
        [sys.executable, "-c", CORE_INSTALL, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert re.fullmatch(rf"error: .* pip install .*'bitfold\[{extra}\] @ \S+'\n", result.stderr)


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"url": "file:///clone", "dir_info": {"editable": True}}, ["--editable", "bitfold[train] @ file:///clone"]),
        ({"url": "file:///b.whl", "archive_info": {}}, ["bitfold[train] @ file:///b.whl"]),
        ({"url": "file:///r", "vcs_info": {"vcs": "git", "commit_id": "ab"}}, ["bitfold[train] @ git+file:///r@ab"]),
    ],
)
def test_install_command_names_the_origin_of_the_installation(monkeypatch, origin, expected):
    monkeypatch.setattr(extras, "distribution", lambda _: SimpleNamespace(read_text=lambda _: json.dumps(origin)))
    assert shlex.split(extras.EXTRAS["train"].install_command)[4:] == expected


def test_only_optional_packages_are_explained():
    with pytest.raises(BitfoldError, match="extra 'cluster'"), extras.explain_missing_extra("cluster"):
        raise ModuleNotFoundError(name="matplotlib.pyplot")
    with pytest.raises(ModuleNotFoundError), extras.explain_missing_extra():
        raise ModuleNotFoundError(name="numpy")


def test_doctor_reports_absent_extras_and_finn_without_failing(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(doctor, "PROBES", [probe for probe in doctor.PROBES if probe.optional])
    monkeypatch.setattr(extras, "find_spec", lambda module: module != "torch")
    monkeypatch.setenv("BITFOLD_FINN_PYTHON", str(tmp_path / "python"))
    with pytest.raises(SystemExit, match="0"):
        main(["doctor"])
    pattern = r"ok +Extra vision.*absent +Extra train +Missing: torch\..*bitfold\[train\].*absent +FINN"
    assert re.search(pattern, capsys.readouterr().out, re.DOTALL)


def test_version_option_prints_the_installed_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"bitfold {version('bitfold')}\n"
