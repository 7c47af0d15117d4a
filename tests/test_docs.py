import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGE_PATTERNS = ("*.md", "*/*.md", "flow/bitfold/**/README.md")
PAGES = sorted({path.resolve() for pattern in PAGE_PATTERNS for path in ROOT.glob(pattern)})


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=[str(page.relative_to(ROOT)) for page in PAGES])
def test_relative_links_have_targets(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


def test_tutorial_commands_give_an_accurate_accelerator(tmp_path):
    text = (ROOT / "docs/tutorial.md").read_text()
    (tmp_path / "train.py").write_text(re.search(r"(?s)```python\n(.*?)```", text)[1])
    commands = "".join(re.findall(r"(?s)```sh\n(.*?)```", text))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["sh", "-ec", commands], cwd=tmp_path, env=environment, check=True)
    assert (np.load(tmp_path / "scores.npy").argmax(1) == np.load(tmp_path / "labels.npy")).mean() > 0.9
    assert (tmp_path / "build/bars/report.html").exists() and (tmp_path / "build/bars/deploy/bitfold_runtime").exists()
