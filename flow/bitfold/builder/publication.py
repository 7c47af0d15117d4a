"""Publishes a build into its output directory without losing a finished output or mixing two designs.

| The stored build                                          | Action                                              |
|-----------------------------------------------------------|-----------------------------------------------------|
| Has only outputs that the new build also has              | It is replaced                                      |
| Has further outputs, of the same design                   | Those stay, and the reports are merged              |
| Has further outputs, of another design or edited          | It moves to previous-N/, whole                      |
| Passed, and the new build, of another design, has failed  | It moves to previous-N/, whole                      |
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bitfold.builder.stored_build import PREVIOUS_REPORTS, REPORT_FILES, StoredBuild
from bitfold.common.build_steps import FOLDING_FILE, PACKAGE_DIRECTORY, PAGE_FILE, REPORT_FILE, RTL_DIRECTORY, STEPS
from bitfold.common.files import write_files
from bitfold.common.output_directory import (
    MANIFEST,
    archive_outputs,
    compute_file_digests,
    lock_directory,
    open_staging_directory,
    publish_outputs,
    read_manifest,
)
from bitfold.report.page import render_page
from bitfold.runtime.atomic_files import write_atomically

if TYPE_CHECKING:
    from bitfold.frontend import Source

# Where a manual Vivado run leaves its results, and where the docs tell the user to copy them.
_MANUAL_RESULTS = ("vivado/results/*", f"{PACKAGE_DIRECTORY}/accelerator.*")
_KEPT_OUTPUTS_NOTE = "The design is unchanged, so the previous build's further outputs and figures were kept."


def publish_build(staging: Path, directory: Path, report: dict[str, Any], source: Source) -> dict[str, Any]:
    """Publish the files in `staging` with `report`. Return the published report, with a note for each moved file."""
    report, notes = json.loads(json.dumps(report)), []
    staged = compute_file_digests(staging)
    with lock_directory(directory):
        stored = StoredBuild.read(directory)
        is_same_design = _is_same_design(stored, report, staged, source)
        unstaged = stored.manifest.keys() - staged.keys() - REPORT_FILES
        has_further_outputs = bool(_get_outputs(stored.report) - _get_outputs(report) if stored.report else unstaged)
        manual_results = _find_manual_results(stored)

        can_merge = is_same_design and stored.has_passed and not report["failures"]
        if has_further_outputs and can_merge and not _has_edited_further_outputs(stored, report, unstaged):
            report, has_further_outputs = _merge_stored_build(stored, staging, report), False
        _write_report(staging, report)  # before the first change to `directory`, in case the disk is full
        loses_results = manual_results or (stored.has_passed and report["failures"])
        if has_further_outputs or (loses_results and not is_same_design):
            archive = archive_outputs(directory, manual_results)
            _restore_previous_report(archive)
            notes.append(f"The previous build has outputs that this one does not replace. It is now in {archive}.")
        notes += _describe_kept_files(publish_outputs(staging, directory))
    return report | {"notes": report["notes"] + notes}


def publish_error_report(directory: Path, header: dict[str, Any], step: str, message: str) -> None:
    """Replace the stored build's report, if it has one, with that of an error. The stored report is renamed."""
    if not StoredBuild.read(directory).report:
        return
    failures = [{"step": step, "message": message}]
    report = header | {"steps": [], "checks": [], "seconds": {}, "status": "failed", "failures": failures}
    with open_staging_directory(directory) as staging, lock_directory(directory):
        manifest = read_manifest(directory)
        for name, previous_name in PREVIOUS_REPORTS.items():
            if previous_name not in manifest and (directory / name).is_file():
                shutil.copyfile(directory / name, staging / previous_name)
        note = f"The other files in this directory are from an earlier build: see {PREVIOUS_REPORTS[REPORT_FILE]}."
        _write_report(staging, report | {"notes": [note]})
        publish_outputs(staging, directory, keep_previous=True, manifest_name=MANIFEST)


def publish_package(files: Mapping[str, bytes], package_dir: Path, replaced_build: StoredBuild) -> list[str]:
    """Copy a package to `package_dir`, and return notes. A package from another output directory is archived."""
    notes = []
    with open_staging_directory(package_dir) as staging:
        write_files(staging, files)
        own_digests = {*replaced_build.manifest.values(), *compute_file_digests(staging).values()}
        with lock_directory(package_dir):
            if not own_digests.issuperset(read_manifest(package_dir).values()):
                notes.append(
                    f"Another build's package was in {package_dir}. It is now in {archive_outputs(package_dir)}."
                )
            return notes + _describe_kept_files(publish_outputs(staging, package_dir))


def _is_same_design(stored: StoredBuild, report: dict[str, Any], staged: dict[str, str], source: Source) -> bool:
    """Equal dependencies are not sufficient: the folding may have been edited, and releases plan differently."""
    if not stored.report or stored.find_changed_keys(report["dependencies"]):
        return False
    if not (stored.has_dependency_record or ("estimated" in report and stored.has_same_model(source))):
        return False
    design_files = [name for name in staged if name.startswith((FOLDING_FILE, f"{RTL_DIRECTORY}/"))]
    if any(stored.manifest.get(name, staged[name]) != staged[name] for name in design_files):
        return False
    if "estimated" not in report or "estimated" not in stored.report:
        return True
    return bool(report["estimated"]["layers"] == stored.report["estimated"]["layers"])


def _get_outputs(report: dict[str, Any]) -> set[str]:
    """Return the steps that ran, the optional C driver, and the outputs of FINN's builder, which is a single step."""
    return {*report["steps"], *report.keys() & {"c_driver"}, *report.get("made", ())}


def _drops_bitstream(previous: dict[str, Any], report: dict[str, Any]) -> bool:
    """Return whether the new build has a package without the bitstream that the stored package has."""
    had_bitstream = previous.get("package", {}).get("has_bitstream", False)
    return bool(had_bitstream and "package" in report and not report["package"]["has_bitstream"])


def _has_edited_further_outputs(stored: StoredBuild, report: dict[str, Any], unstaged: set[str]) -> bool:
    package = [f"{PACKAGE_DIRECTORY}/"] if _drops_bitstream(stored.report, report) else []
    return bool(stored.find_edited_files(*unstaged, *package))


def _find_manual_results(stored: StoredBuild) -> list[str]:
    paths = (path for pattern in _MANUAL_RESULTS for path in stored.directory.glob(pattern))
    names = (path.relative_to(stored.directory).as_posix() for path in paths)
    return [name for name in names if name not in stored.manifest] if stored.manifest else []


def _merge_stored_build(stored: StoredBuild, staging: Path, report: dict[str, Any]) -> dict[str, Any]:
    """Copy the stored build's further outputs into `staging`, and return a report that describes all of them."""
    previous = stored.report
    steps = set(report["steps"])
    if _drops_bitstream(previous, report):  # the stored package is the new one plus the bitstream
        shutil.rmtree(staging / PACKAGE_DIRECTORY)
        report, steps = report | {"package": previous["package"]}, steps - {"deploy"}
    has_new_package = (staging / PACKAGE_DIRECTORY).exists()
    for name in stored.manifest.keys() - REPORT_FILES:
        if not (staging / name).exists() and not (has_new_package and Path(name).is_relative_to(PACKAGE_DIRECTORY)):
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(stored.directory / name, staging / name)

    # FINN's builder is the step "finn", which takes the position of all steps after `fold`.
    kept_steps = [step for step in previous["steps"] if step not in steps]
    merged = previous | report
    merged["steps"] = [step for step in (*STEPS, "finn") if step in steps or step in kept_steps]
    checks = [check for check in report["checks"] if check["stage"] not in kept_steps]
    checked_steps = {check["stage"] for check in checks}
    checks += [check for check in previous["checks"] if check["stage"] not in checked_steps]
    merged["checks"] = sorted(checks, key=lambda check: STEPS.index(check["stage"]))
    merged["seconds"] = previous["seconds"] | report["seconds"]
    if "made" in previous:
        merged["made"] = list(dict.fromkeys([*previous["made"], *report.get("made", ())]))
    merged["notes"] = list(dict.fromkeys([*report["notes"], _KEPT_OUTPUTS_NOTE]))
    if report["fingerprint"] and _get_outputs(report) <= _get_outputs(previous):
        merged["fingerprint"] = previous["fingerprint"]  # the longer build is still up to date
    return merged


def _restore_previous_report(archive: Path) -> None:
    """In an archived build, replace the report of a later error with the build's own."""
    manifest = read_manifest(archive)
    for name, previous_name in PREVIOUS_REPORTS.items():
        if previous_name in manifest and (archive / previous_name).is_file():
            (archive / previous_name).replace(archive / name)
            manifest[name] = manifest.pop(previous_name)
            write_atomically(archive / MANIFEST, json.dumps(manifest, indent=1))


def _write_report(staging: Path, report: dict[str, Any]) -> None:
    write_files(staging, {REPORT_FILE: json.dumps(report, indent=2) + "\n", PAGE_FILE: render_page(report)})


def _describe_kept_files(paths: list[Path]) -> list[str]:
    return [f"A file that was added or edited since the previous build is now {path}." for path in paths]
