"""`python3 -m bitfold_runtime self-test`, `throughput`, `predict` or `serve`, in a deployment package on the board."""

from __future__ import annotations

import json
import signal
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from .detector import read_package_metadata
from .diagnostics import self_test, throughput
from .driver import Driver
from .errors import BitfoldError
from .onnx_engine import OnnxEngine
from .predict import predict_files
from .server.tcp_server import serve_engine
from .settings import HELP, Settings

PACKAGE_DIRECTORY = Path(__file__).parent.parent
SETTING_TYPES = {"host": str, "port": int, "token_file": Path, "max_megabytes": float, "timeout": float}


def parse_arguments() -> Namespace:
    parser = ArgumentParser(prog="python3 -m bitfold_runtime", description="Test or use this package's accelerator.")
    parser.add_argument("command", choices=["self-test", "throughput", "predict", "serve"], help="see predict --help")
    parser.add_argument("--frames", type=int, help="the throughput test's batch size")
    group = parser.add_argument_group("serve")
    group.add_argument("--onnx", type=Path, help="Serve this standard ONNX file on ONNX Runtime, not the accelerator.")
    for name, parse in SETTING_TYPES.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=parse, default=getattr(Settings, name), help=HELP[name])
    return parser.parse_args()


def main() -> None:
    try:
        if sys.argv[1:2] == ["predict"]:  # it has a parser of its own
            predict_files(PACKAGE_DIRECTORY, sys.argv[2:])
            return
        arguments = parse_arguments()
        if arguments.command == "serve":
            settings = Settings(**{name: getattr(arguments, name) for name in HELP})
            if arguments.onnx:
                engine = OnnxEngine(arguments.onnx)
                serve_engine(engine, settings, engine.metadata)
            else:
                serve_engine(Driver(PACKAGE_DIRECTORY), settings, read_package_metadata(PACKAGE_DIRECTORY))
        elif arguments.command == "self-test":
            driver = Driver(PACKAGE_DIRECTORY)
            print(f"passed: {self_test(driver)} frames equal the golden model's, at {driver.clock_mhz:g} MHz")
        elif arguments.command == "throughput":
            print(json.dumps(throughput(Driver(PACKAGE_DIRECTORY), arguments.frames), indent=2))
        else:
            sys.exit("error: give `predict` before its files and options.")
    except (BitfoldError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
