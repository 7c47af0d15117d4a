"""Benchmark results as Markdown tables and as a plot."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import matplotlib as mpl
from designs import DESIGNS, FINN, PAPER, THESIS, get_comparable_fps, get_rate
from matplotlib.figure import Figure

Results = Mapping[str, dict[str, Any]]
RATE_COLUMNS = {"clocks_per_frame": "Cycles", "frames_per_second": "Frames/s", "latency_clocks": "Latency"}
AREA_COLUMNS = {
    "luts": "LUT",
    "route_through_luts": "Route-through",
    "flip_flops": "FF",
    "carry_cells": "Carry",
    "bram18": "BRAM18",
    "dsps": "DSP",
}
PANELS = {"Traffic signs, 640x480": THESIS, "CNV-W1A1": FINN, "BDS-VGG16 Tiny, one frame at a time": PAPER}


def format_table(header: list[str], rows: Iterable[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def format_area_table(results: Results) -> str:
    def format_row(name: str, result: dict[str, Any]) -> list[str]:
        rate, area, published = get_rate(result), result["synthesized"], DESIGNS[name].published
        fps = published and get_comparable_fps(result, published)
        return [
            f"`{name}`",
            *(f"{rate[key]:,.0f}" if key in rate else "" for key in RATE_COLUMNS),
            *(f"{area[key]:,}" for key in AREA_COLUMNS),
            f"{fps / published.frames_per_second * published.luts / area['luts']:.1f}x" if published and fps else "",
        ]

    header = ["Config", *RATE_COLUMNS.values(), *AREA_COLUMNS.values(), "Gain"]
    return format_table(header, (format_row(*item) for item in results.items()))


def format_timing_table(results: Results) -> str:
    def format_row(name: str, area: dict[str, Any]) -> list[str]:
        return [f"`{name}`", str(area["logic_levels"]), f"{area['logic_delay_ns']:.2f}", f"{area['largest_fan_out']:,}"]

    rows = (format_row(name, result["synthesized"]) for name, result in results.items())
    return format_table(["Config", "Levels", "Delay, ns", "Fan-out"], rows)


def format_error_table(results: Results) -> str:
    def format_row(name: str, result: dict[str, Any]) -> list[str]:
        estimated, area, simulated = result["estimated"], result["synthesized"], result.get("simulated")
        return [
            f"`{name}`",
            f"{estimated['clocks_per_frame'] - simulated['clocks_per_frame']:,}" if simulated else "",
            *(f"{estimated[key] / area[key] - 1:+.1%}" for key in list(AREA_COLUMNS)[:4]),
            *(f"{estimated[key] - area[key]:+}" for key in ("bram18", "dsps")),
        ]

    return format_table(["Config", "Cycles", *AREA_COLUMNS.values()], (format_row(*item) for item in results.items()))


def format_build_time_table(results: Results) -> str:
    rows = (
        [f"`{name}`", f"{x['wall_seconds']:,.0f}", f"{x['cpu_seconds']:,.0f}", f"{x['gigabytes']:.1f}"]
        for name, x in results.items()
        if "wall_seconds" in x
    )
    return format_table(["Config", "Wall s", "CPU s", "GB"], rows)


def plot_results(results: Results, path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, (title, published) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        axes.scatter(published.luts, published.frames_per_second, c="grey", marker="s", label=published.source)
        axes.axline((0, 0), (published.luts, 2 * published.frames_per_second), c="grey", ls=":", label="twice that")
        own_results = {
            name: result
            for name, result in results.items()
            if DESIGNS[name].published == published and get_comparable_fps(result, published)
        }
        points = [
            (result["synthesized"]["luts"], get_comparable_fps(result, published)) for result in own_results.values()
        ]
        axes.scatter([x for x, _ in points], [y for _, y in points], label="bitfold, synthesized")
        for name, point in zip(own_results, points, strict=True):
            axes.annotate(
                "_".join(name.split("_")[1:-1]).replace("_vga", ""),
                point,
                (4, 4),
                textcoords="offset points",
                rotation=45,
                fontsize=8,
            )
        top = max([published.frames_per_second, *(y for _, y in points)])
        axes.set(
            title=title,
            xlabel="LUTs",
            ylabel="frames/s at 100 MHz",
            xlim=(0, 1.25 * published.luts),
            ylim=(0, 1.5 * top),
        )
        axes.legend(fontsize=8, loc="upper left")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bitfold"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
