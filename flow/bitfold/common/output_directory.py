"""Output directories. A command writes into a private staging directory, and publishes its files when it has finished.

The manifest lists the published files with their hashes. It distinguishes them from files that the user added or
edited, which are never deleted or overwritten.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from hashlib import file_digest
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from bitfold.common.signals import defer_signals
from bitfold.common.user_files import read_json_object
from bitfold.runtime.atomic_files import replace_atomically
from bitfold.runtime.errors import BitfoldError

# A build removes the obsolete files of its manifest. Other commands have their own, so it never removes their results.
MANIFEST, RESULTS_MANIFEST = ".bitfold.json", ".bitfold-results.json"
LOCK_FILE, STAGING_PREFIX = ".bitfold.lock", ".building-"


@contextmanager
def open_staging_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty directory inside `directory`, so that a move from it is atomic.

    An error about a staged file names that file's final path, because the user never sees the staging directory.
    """
    staging = None
    try:
        directory.mkdir(parents=True, exist_ok=True)
        remove_stale_staging_directories(directory)
        with ExitStack() as stack:
            # The lock on the parent excludes a cleanup between the creation and the locking of the staging directory.
            with _hold_file_lock(directory, fcntl.LOCK_SH):
                staging = Path(stack.enter_context(TemporaryDirectory(prefix=STAGING_PREFIX, dir=directory)))
                stack.enter_context(_hold_file_lock(staging, fcntl.LOCK_SH))
            yield staging
    except BitfoldError as error:
        if staging and staging.name in str(error):
            error.args = (str(error).replace(f"{staging.name}/", ""),)
        raise
    except OSError as error:
        path = Path(os.fsdecode(error.filename2 or error.filename or directory))
        if staging and not (error.errno and path.absolute().is_relative_to(directory.absolute())):
            raise  # not a write to this directory
        path = Path(*(part for part in path.parts if not part.startswith(STAGING_PREFIX)))
        raise BitfoldError(
            f"Cannot write {path}: {error.strerror}. Check the path, its permissions and the free disk space."
        ) from None


def remove_stale_staging_directories(directory: Path) -> None:
    """Remove the staging directories of killed processes. A live process holds a lock on its own."""
    exclusive = fcntl.LOCK_EX | fcntl.LOCK_NB
    for staging in directory.glob(f"{STAGING_PREFIX}*/"):
        with suppress(OSError), _hold_file_lock(directory, exclusive), _hold_file_lock(staging, exclusive):
            shutil.rmtree(staging)


def replace_files(directory: Path, files: Mapping[str, str | bytes]) -> None:
    """Write `files` atomically, with no manifest. If one cannot be written, none is replaced."""
    with defer_signals(), ExitStack() as stack:
        for name, content in files.items():
            temporary = stack.enter_context(replace_atomically(directory / name))
            temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def publish_outputs(
    staged: Path, directory: Path, *, keep_previous: bool = False, manifest_name: str = ""
) -> list[Path]:
    """Replace the published files of `directory` with the files in `staged`.

    A file that the user added under the same name, or edited, is renamed to NAME.kept-N. Returns those new paths.
    With `keep_previous`, published files that are not in `staged` stay, and stay in the manifest. The default
    `manifest_name` is then `RESULTS_MANIFEST`, and otherwise `MANIFEST`.
    """
    manifest_name = manifest_name or (RESULTS_MANIFEST if keep_previous else MANIFEST)
    digests = compute_file_digests(staged)
    with lock_directory(directory):
        manifest = read_manifest(directory, manifest_name)
        listed = {name: digest for name, digest in manifest.items() if (directory / name).exists()}
        (staged / manifest_name).write_text(json.dumps(listed | digests if keep_previous else digests, indent=1))
        for name in digests:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
        obsolete = set() if keep_previous else listed.keys() - digests.keys()
        kept = []
        for name in sorted(digests.keys() | obsolete):
            path = directory / name
            if path.exists() and compute_file_digest(path) not in {listed.get(name, ""), digests.get(name, "")}:
                kept.append(path.rename(_find_unused_path(path.with_name(f"{path.name}.kept"))))
        for name in [*digests, manifest_name]:
            (staged / name).replace(directory / name)
        for name in obsolete:
            (directory / name).unlink(missing_ok=True)
        _remove_empty_parents(directory, obsolete)
    return kept


def archive_outputs(directory: Path, unlisted: Iterable[str] = ()) -> Path:
    """Move the published files, their manifest and the `unlisted` files to a new subdirectory, and return it."""
    with lock_directory(directory):
        archive = _find_unused_path(directory / "previous")
        names = [name for name in {*read_manifest(directory), *unlisted, MANIFEST} if (directory / name).is_file()]
        for name in names:  # first, so that a full disk leaves every file where it was
            (archive / name).parent.mkdir(parents=True, exist_ok=True)
        for name in names:
            (directory / name).rename(archive / name)
        _remove_empty_parents(directory, names)
    return archive


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other processes and defer signals while the published files change. The lock is reentrant."""
    with FileLock(directory.resolve() / LOCK_FILE, is_singleton=True), defer_signals():
        yield


def read_manifest(directory: Path, manifest_name: str = MANIFEST) -> dict[str, str]:
    """Return the hash of each published file, by relative path. Paths that leave `directory` are ignored."""
    listed = read_json_object(directory / manifest_name) if (directory / manifest_name).exists() else {}
    return {
        name: str(digest)
        for name, digest in listed.items()
        if not Path(name).is_absolute() and (directory / name).resolve().is_relative_to(directory.resolve())
    }


def get_intact_files(directory: Path) -> dict[str, str]:
    """Return the manifest, or an empty one if any of its files was edited or removed."""
    listed = read_manifest(directory)
    return listed if all(compute_file_digest(directory / name) == digest for name, digest in listed.items()) else {}


def compute_file_digest(path: Path) -> str | None:
    """Return the SHA-256 of the file, or None if `path` is not a file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def compute_file_digests(directory: Path) -> dict[str, str]:
    """Return the hash of every file under `directory`, by relative path."""
    paths = sorted(directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): digest for path in paths if (digest := compute_file_digest(path))}


def _find_unused_path(prefix: Path) -> Path:
    paths = (prefix.with_name(f"{prefix.name}-{number}") for number in count(1))
    return next(path for path in paths if not path.exists())


def _remove_empty_parents(directory: Path, names: Iterable[str]) -> None:
    for parent in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):
            (directory / parent).rmdir()


@contextmanager
def _hold_file_lock(path: Path, operation: int) -> Iterator[None]:
    """Hold a `flock`, which the kernel releases however the process ends."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)
