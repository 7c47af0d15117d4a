"""`bitfold doctor`."""

from bitfold.runtime.errors import BitfoldError


def doctor() -> None:
    """Check the tools and extras that bitfold needs, and say what each missing one is for."""
    from bitfold.builder.doctor import PROBES

    failed = []
    for probe in PROBES:
        passed, detail = probe.run_check()
        status = "ok" if passed else "absent" if probe.optional else "FAILED"
        print(f"{status:<8}{probe.name:<17}{detail}", flush=True)
        if not passed:
            print(f"{'':<25}{'Only needed' if probe.optional else 'Needed'} for {probe.needed_for}.")
            failed += [] if probe.optional else [probe.name]
    if failed:
        raise BitfoldError(f"A default build would fail. See above for: {', '.join(failed)}.")
