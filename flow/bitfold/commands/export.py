"""`bitfold export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bitfold.runtime.errors import BitfoldError


def export(
    model: Annotated[Path, Argument(help="A QONNX file, or the output directory of a build.")],
    output: Annotated[Path, Option(help="The standard ONNX file to write.")],
    input_shape: Annotated[
        tuple[int, int, int, int] | None,
        Option(help="Rebuilds a fully convolutional network for another size.", metavar="N C H W", min=1),
    ] = None,
) -> None:
    """Write a model as standard ONNX, which any CPU runs with ONNX Runtime alone."""
    from bitfold.builder.plain_onnx import save_plain_onnx
    from bitfold.common.build_steps import SOURCE_FILE

    source = model / SOURCE_FILE if model.is_dir() else model
    if output.resolve() == source.resolve():
        raise BitfoldError(f"--output would overwrite the model {source}. Choose another name.")
    if output.is_dir():
        raise BitfoldError(f"--output is {output}, which is a directory. Give a file name.")
    description = save_plain_onnx(source, output, input_shape)
    print(f"Wrote {output}: {description}")
