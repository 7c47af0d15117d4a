"""`bitfold serve`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bitfold.builder.engines import EngineKind
from bitfold.runtime.settings import HELP, Settings


def serve(
    target: Annotated[Path, Argument(help="A build directory, a QONNX file, or with --on onnx a standard ONNX file.")],
    on: Annotated[EngineKind, Option(help="The inference engine.", case_sensitive=False)] = EngineKind.GOLDEN,
    host: Annotated[str, Option(help=HELP["host"])] = Settings.host,
    port: Annotated[int, Option(help=HELP["port"])] = Settings.port,
    token_file: Annotated[Path | None, Option(help=HELP["token_file"])] = None,
    max_megabytes: Annotated[float, Option(help=HELP["max_megabytes"])] = Settings.max_megabytes,
    timeout: Annotated[float, Option(help=HELP["timeout"])] = Settings.timeout,
) -> None:
    """Answer inference requests on a TCP socket, until Ctrl-C."""
    from bitfold.builder.engines import open_engine
    from bitfold.runtime.onnx_engine import OnnxEngine
    from bitfold.runtime.server import tcp_server

    settings = Settings(host, port, token_file, max_megabytes, timeout)
    with open_engine(target, on) as engine:
        if isinstance(engine, OnnxEngine):
            metadata = engine.metadata
        else:
            from bitfold.training.model_loader import read_metadata  # imports the compiler

            metadata = read_metadata(target)
        tcp_server.serve_engine(engine, settings, metadata)
