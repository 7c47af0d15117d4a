"""A fake of `finn build`: records the call, and leaves the files that FINN's steps would. It always exits with 0.

It computes nothing: its simulations are the expected outputs, unless FAKE_FINN_FAULT injects a fault.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np

fault, config = os.environ.get("FAKE_FINN_FAULT"), json.loads(Path(sys.argv[-2]).read_text())
call = {"arguments": sys.argv[1:], "directory": str(Path.cwd()), "config": config}
Path(os.environ["FAKE_FINN_CALL_FILE"]).write_text(json.dumps(call))

timing = "Timing constraints are not met." if fault == "timing" else "All user specified timing constraints are met."
files_by_step = {
    "step_create_stitched_ip": {"stitched_ip/ip/component.xml": "ip"},
    "step_measure_rtlsim_performance": {"report/rtlsim_performance.json": "[]"},
    "step_out_of_context_synthesis": {} if fault == "no output" else {"report/ooc_synth_and_timing.json": "{}"},
    "step_synthesize_bitfile": {"bitfile/finn-accel.bit": "bit", "report/post_route_timing.rpt": timing},
    "step_make_driver": {"driver/settings.json": "{}"},
    "step_deployment_package": {"deploy/bitfile/finn-accel.bit": "bit", "deploy/bitfile/finn-accel.hwh": "hwh"},
}
files = {name: text for step in config["steps"] for name, text in files_by_step.get(step, {}).items()} | {
    "report/metadata_builder.json": json.dumps({"status": "failed" if fault == "step" else "ok"}),
    "build_dataflow.log": "[t]INFO: start\n" + "[t]ERROR: FINN ERROR: HLS IP Generation failed.\n" * (fault == "step"),
}
results = Path(config["output_dir"])
for name, text in files.items():
    (results / name).parent.mkdir(parents=True, exist_ok=True)
    (results / name).write_text(text)

(results / "verification_output").mkdir()
for verification in config["verify_steps"][: 1 if fault == "skipped" else None]:
    for index, frame in enumerate(np.load(config["verify_expected_output_npy"])):
        is_corrupted = fault == "values" and verification == "stitched_ip_rtlsim" and index == 1
        verdict = "FAIL" if is_corrupted else "SUCCESS"
        np.save(
            results / "verification_output" / f"verify_{verification}_{index}_{verdict}.npy", frame[None] + is_corrupted
        )
