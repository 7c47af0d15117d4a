"""Prints the thesis's area for each layer of the W1A8 sign network beside our estimate at its folding, as Markdown."""

from pathlib import Path
from tempfile import TemporaryDirectory

from bitfold.api import Config, build
from bitfold.networks.sign_resources import thesis_resources

# Kernel, channels, filters, and the LUTs and BRAM18 of the thesis's tables 4.6 and 4.9 and its text.
# As in our estimates, a pool's block RAM is counted with the layer before it.
PUBLISHED = [
    (5, 3, 40, 1_422, 12 + 20),
    (1, 40, 20, 504, 0),
    (3, 20, 48, 4_418, 40),
    (1, 48, 24, 690, 0),
    (3, 24, 48, 5_223, 48 + 24),
    (1, 48, 24, 690, 0),
    (3, 24, 64, 6_790, 48),
    (1, 64, 32, 1_207, 0),
    (3, 32, 64, 9_025, 64),
    (1, 64, 10, 465, 0),
]


def main() -> None:
    with TemporaryDirectory() as directory:
        config = Config(
            network="signs_w1a8",
            board="ZedBoard",
            input_shape=(1, 3, 480, 640),
            folding="filter_element",
            generate_outputs=("estimate_reports",),
            output_dir=Path(directory),
        )
        estimated = build(config)["estimated"]
    print("| Layer | Thesis: LUTs | By its polynomial | BRAM18 | Ours: PE x SIMD | LUTs | BRAM18 | DSPs |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    layers: list[dict] = []
    for layer in estimated["layers"]:  # an activation with a stage of its own counts with its matrix
        if layer["matrices"]:
            layers.append(layer)
        elif layers:
            layers[-1] = layers[-1] | {key: layers[-1][key] + layer[key] for key in ("luts", "bram18", "dsps")}
    for (kernel, channels, filters, luts, bram18), layer in zip(PUBLISHED, layers, strict=True):
        fitted = f"{thesis_resources(channels, filters).luts:,}" if kernel == 3 else ""
        folding = "{pe} x {simd}".format(**layer["matrices"][0])
        name = f"{kernel}x{kernel}, {channels} to {filters}"
        print(f"| {name} | {luts:,} | {fitted} | {bram18} | {folding} | {_format_resources(layer)} |")
    luts, bram18 = (sum(row[column] for row in PUBLISHED) for column in (3, 4))
    print(f"| All | {luts:,} | | {bram18} | | {_format_resources(estimated)} |")
    print(f"\nOurs takes {estimated['clocks_per_frame']:,} cycles per frame.")


def _format_resources(resources: dict) -> str:
    return f"{resources['luts']:,} | {resources['bram18']} | {resources['dsps']}"


if __name__ == "__main__":
    main()
