"""Records a build that is refused before its first step, so that an earlier report is not mistaken for its pass."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bitfold.builder import finn_keys
from bitfold.builder.stored_build import StoredBuild
from bitfold.common.user_files import read_json_object
from bitfold.runtime.errors import BitfoldError

STEP = "config"
# The report's header. A refused config may lack these values, so the stored build's are repeated.
HEADER_KEYS = ("format", "bitfold", "model", "untrained", "board", "part", "device", "clock_mhz", "backend")


@contextmanager
def record_refusal(directory: Path | None) -> Iterator[None]:
    """If the block raises `BitfoldError`, replace the report of the build in `directory`, if there is one."""
    try:
        yield
    except BitfoldError as error:
        with suppress(BitfoldError, OSError):  # the first error is the one to show
            if directory and (stored := StoredBuild.read(directory).report):
                from bitfold.builder.publication import publish_error_report

                header = {key: stored[key] for key in HEADER_KEYS}
                publish_error_report(directory, header, STEP, str(error))
        raise


def find_output_directory(config_path: Path) -> Path | None:
    """Return the directory that `load_config` would choose if all other keys were valid, or None."""
    with suppress(BitfoldError, OSError, RuntimeError):  # the last is from expanding an unknown ~user
        path = config_path / finn_keys.CONFIG_FILE if config_path.is_dir() else config_path
        match {key.lower(): value for key, value in read_json_object(path).items()}.get("output_dir"):
            case None:
                return Path("build", path.stem)
            case str(name) if name.isprintable():
                return path.parent / Path(name.strip()).expanduser()
    return None
