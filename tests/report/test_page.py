"""report.html."""

import html
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bitfold.report.columns import assign_columns
from bitfold.report.page import render_page


def extract_text(source):
    return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", "", source, flags=re.DOTALL)).split())


def read_page(project):
    return (project.output / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("fields", "sections"),
    [
        ({"stop_step": "export"}, "verdict checks"),
        ({"stop_step": "streamline"}, "verdict checks host"),
        ({"stop_step": "lower", "backend": "finn_hls"}, "verdict graph checks host"),
        ({"stop_step": "fold", "backend": "finn_hls"}, "verdict graph layers accuracy checks host notes"),
        ({"stop_step": "stitch"}, "verdict graph layers accuracy checks host"),
    ],
)
def test_page_has_the_sections_of_the_build_and_fetches_nothing(project, fields, sections):
    assert project.build(**fields) is None
    source, report = read_page(project), project.report
    assert re.findall(r'<section id="(\w+)"', source) == sections.split()
    assert not re.search(r'<script|<link|src=|url\(|@import|href="[^#]', source)
    assert all(check["subject"] in extract_text(source) for check in report["checks"])
    if estimated := report.get("estimated"):
        assert f"The bottleneck is {estimated['slowest_layer']}, at {estimated['clocks_per_frame']:,}" in extract_text(
            source
        )
        assert source.count('<tr class="slowest">') == 1


def test_suggested_target_fps_gives_the_estimated_design(project):
    assert project.build(target_fps=20_000, stop_step="fold") is None
    before, advice = project.report["estimated"], extract_text(read_page(project))
    target, luts = re.search(r'set "target_fps": (\d+), .*? frames/s in ([\d,]+) LUTs', advice).groups()

    assert project.build(target_fps=int(target), folding="auto", stop_step="fold") is None
    after = project.report["estimated"]
    assert f"{after['luts']:,}" == luts and after["frames_per_second"] >= 1.98 * before["frames_per_second"]


def test_fastest_design_explains_its_limit(project):
    assert project.build(target_fps="max", stop_step="fold") is None
    assert re.search(
        "not achievable: .*(The nearest target_fps that works|DMA limits)", extract_text(read_page(project))
    )


def test_synthesis_overrides_the_estimate(built):
    report = built.report
    area = {"luts": 2 * report["estimated"]["luts"], "bram18": 0, "dsps": 0, "flip_flops": 9}
    report["synthesized"] = area | {"fits": False, "share_of_device": 1.2, "tool": "Yosys"}
    report["synthesized"] |= {"logic_delay_ns": 2.5, "largest_fan_out": 5}
    text = extract_text(render_page(report))
    assert "Does not fit 120% of the xc7z020, synthesized" in text and f"{area['luts']:,} -50.0%" in text


def test_names_are_escaped(built):
    report = json.loads(json.dumps(built.report).replace("conv0", "<i>&").replace("model.onnx", "</title><i>"))
    assert "<i>" not in render_page(report) and "</title><i> on ZedBoard" in extract_text(render_page(report))


@given(st.lists(st.lists(st.integers(0, 99), max_size=3), max_size=14))
def test_drawn_wires_reproduce_the_graph(choices):
    inputs = {"0": []} | {str(n): [str(x % n) for x in picks] for n, picks in enumerate(choices, 1)}
    carried, drawn = {}, {}
    for column in assign_columns(inputs):
        for slot in column:
            sources = [carried[row] for row in slot.sources]
            assert sources == [slot.name] if slot.is_wire else drawn.setdefault(slot.name, sources) is sources
        carried = {slot.row: slot.name for slot in column}
        assert len(carried) == len(column)
    assert drawn == inputs
