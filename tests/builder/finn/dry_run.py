"""Takes a handover directory through the real FINN as far as it goes without Vivado, in FINN's environment.

FINN parses the command and the config, runs its first steps, inserts converters and FIFOs, generates every
node's code, and verifies the handover's vectors, with its Python models in place of the compiled C++.
"""

import os
import sys
from pathlib import Path

import finn.xsi
from finn.util.settings import get_settings

finn.xsi.SimEngine = None  # the builder imports this name for a type hint, which would load Vivado's simulator


def run_steps(arguments):
    from finn.builder import build_dataflow, build_dataflow_steps
    from finn.builder.build_dataflow_config import DataflowBuildConfig
    from finn.interface.run_finn import build
    from finn.transformation.fpgadataflow.insert_dwc import InsertDWC
    from finn.transformation.fpgadataflow.insert_fifo import InsertFIFO
    from finn.transformation.fpgadataflow.specialize_layers import SpecializeLayers
    from finn.util.verification import despecialize_model
    from qonnx.core.modelwrapper import ModelWrapper

    options = build.make_context("build", arguments).params
    config, model = DataflowBuildConfig.construct_from(options["flow_config"]), ModelWrapper(str(options["model"]))
    names = [step.__name__ for step in build_dataflow.resolve_build_steps(config)]
    assert names == [name for name in build_dataflow.default_build_dataflow_steps if name in names]
    verifications, config.verify_steps = config.verify_steps, []
    for name in names[: names.index("step_generate_hardware")]:
        model = build_dataflow_steps.build_dataflow_step_lookup[name](model, config)
    for verification in verifications:
        build_dataflow_steps.verify_step(despecialize_model(model), config, verification.value, need_parent=True)
    for transformation in (InsertDWC(), InsertFIFO(create_shallow_fifos=True), SpecializeLayers(config.fpga_part)):
        model = model.transform(transformation)
    build_dataflow_steps.step_hw_codegen(model, config)


def set_finn_variables(scratch):
    scratch.mkdir(exist_ok=True)
    os.environ |= {"FINN_BUILD_DIR": str(scratch), "FINN_SETTINGS": str(scratch / "none.yaml")}
    os.environ |= {"FINN_RTLLIB": get_settings().finn_rtllib, "XILINX_VIVADO": str(scratch / "2024.2")}


if __name__ == "__main__":
    assert sys.argv[1] == "build"
    set_finn_variables(Path("work").resolve())
    run_steps(sys.argv[2:])
