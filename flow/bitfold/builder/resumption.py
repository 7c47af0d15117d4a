"""Decides which stored files a build with `start_step` may reuse.

A step whose dependencies have changed is stale, and runs again together with every later step. A build is refused
where that would discard the user's edit or start Vivado unasked, and where a file that it would reuse was edited.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bitfold.builder.config import Config
from bitfold.builder.fingerprints import FIRST_DEPENDENT_STEP
from bitfold.builder.stored_build import StoredBuild
from bitfold.common.build_steps import FOLDING_FILE, REPORT_FILE, RTL_DIRECTORY, SOURCE_FILE, STEPS
from bitfold.common.output_directory import MANIFEST
from bitfold.runtime.errors import BitfoldError

# The files that must be unedited for the results of each step to be reused, by the start of their paths.
_VERIFIED_FILES = {"export": (SOURCE_FILE,), "stitch": (f"{RTL_DIRECTORY}/", "sim/"), "bitfile": ("vivado/",)}


@dataclass(frozen=True)
class ResumePoint:
    """`step` is the first step that runs. `note` explains why, if that is before the config's `start_step`."""

    config: Config
    stored: StoredBuild
    step: str
    note: str | None = None

    def is_reused(self, step: str) -> bool:
        return STEPS.index(step) < STEPS.index(self.step)

    def find_file(self, step: str, name: str) -> Path | None:
        """Return the path of the stored file `name`, or None if `step`, which writes it, runs again."""
        if not self.is_reused(step):
            return None
        path = self.stored.directory / name
        is_listed = any(Path(listed).is_relative_to(name) for listed in self.stored.manifest)
        # The user may supply a folding file, or the results of a manual Vivado run, which `Implementation` checks.
        may_be_unlisted = step in ("fold", "bitfile")
        if not (path.exists() and (is_listed or may_be_unlisted)):
            raise _create_missing_file_error(self.config, path)
        return path

    def require_unedited(self, step: str, *prefixes: str) -> None:
        """Raise `BitfoldError` if `step` is reused and a file whose path starts with one of `prefixes` was edited."""
        if self.is_reused(step) and (edited := self.stored.find_edited_files(*prefixes)):
            raise BitfoldError(
                f"{self.stored.directory / edited[0]} was edited or removed, or is of another design: its hash is not "
                f"the one in {MANIFEST}, and bitfold ships only files that it generated and checked. Set start_step to "
                f"'{'stitch' if step == 'bitfile' else step}' to generate it again. An edited file is then kept as "
                "NAME.kept-1."
            )


def find_resume_point(config: Config, find_unrecorded_change: Callable[[StoredBuild], str | None]) -> ResumePoint:
    """`find_unrecorded_change` returns the first step of a 0.3.0 build whose result differs under `config`."""
    directory = config.output_dir or Path()
    if config.start_step == STEPS[0]:
        return ResumePoint(config, StoredBuild(directory, {}, {}), STEPS[0])
    if not (directory / SOURCE_FILE).exists():
        raise _create_missing_file_error(config, directory / SOURCE_FILE)

    stored = StoredBuild.read(directory)
    stale = _find_stale_steps(config, stored, find_unrecorded_change)
    step = min([config.start_step, *stale], key=STEPS.index)
    point, requested = ResumePoint(config, stored, step), ResumePoint(config, stored, config.start_step)
    if step != config.start_step:
        reason = f"start_step is '{config.start_step}', but {stale[step]}"
        if requested.is_reused("bitfile") and "bitfile" in config.steps:
            raise BitfoldError(
                f"{reason}, so the bitstream in {directory} cannot be reused. Remove start_step to run Vivado again, "
                "or restore the earlier settings."
            )
        if requested.is_reused("fold") and not point.is_reused("fold") and _has_edited_folding(config, stored):
            raise BitfoldError(
                f"{reason}, so the step 'fold' would replace your edited {directory / FOLDING_FILE}. Name a copy of it "
                "in 'folding_config_file', and remove start_step."
            )
        point = ResumePoint(config, stored, step, f"{reason}, so the steps from '{step}' on ran again.")
    for reused_step, prefixes in _VERIFIED_FILES.items():
        if reused_step in config.steps:
            point.require_unedited(reused_step, *prefixes)
    return point


def _find_stale_steps(
    config: Config, stored: StoredBuild, find_unrecorded_change: Callable[[StoredBuild], str | None]
) -> dict[str, str]:
    """Return the reason for each step at which the stored build stops matching `config`."""
    if not stored.report:
        return {STEPS[0]: f"{stored.directory} has no unedited {REPORT_FILE} that shows what it was built from"}
    changed = stored.find_changed_keys(stored.describe_current_dependencies(config))
    stale = {}
    for step in {FIRST_DEPENDENT_STEP[key] for key in changed}:
        keys = " and ".join(f"'{key}'" for key in changed if FIRST_DEPENDENT_STEP[key] == step)
        stale[step] = f"the value or file of {keys} has changed since the stored build"
    if not stored.has_dependency_record:
        if changed_step := find_unrecorded_change(stored):
            stale.setdefault(changed_step, f"the step '{changed_step}' gives another result than in the stored build")
        if not stored.report.get("fingerprint"):  # 0.3.0 resumed without these checks, so its files may be mixed
            stale["stitch"] = "the stored build was itself resumed by a release that did not check its files"
    if _has_edited_folding(config, stored):
        stale["stitch"] = f"{FOLDING_FILE} was edited"
    return stale


def _has_edited_folding(config: Config, stored: StoredBuild) -> bool:
    path = stored.directory / FOLDING_FILE
    if config.folding_config_file and config.folding_config_file.resolve() == path.resolve():
        return False  # an input of the build, so its hash is among the dependencies
    return path.exists() and bool(stored.find_edited_files(FOLDING_FILE))


def _create_missing_file_error(config: Config, path: Path) -> BitfoldError:
    return BitfoldError(
        f"start_step '{config.start_step}' needs {path} from an earlier build. Build once without start_step."
    )
