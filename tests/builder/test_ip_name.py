"""`ip_name` renames every module, so that several builds can share a design."""

import re

import numpy as np
import pytest

from bitfold.builder.module_renaming import apply_ip_name
from bitfold.common import process
from bitfold.common.files import write_files
from bitfold.runtime.driver import Driver
from bitfold.simulated_board import SimulatedBoard
from bitfold.simulation.verilator import compile_program
from projects import Project

IP_NAME = "accelerator_2_shell"  # it contains the default name and the shell's suffix


@pytest.fixture(scope="module")
def renamed(tmp_path_factory, net):
    project = Project(tmp_path_factory.mktemp("renamed"), net)
    outputs = ["pynq_driver", "cpp_driver"]
    assert project.build(ip_name=IP_NAME, input_tlast=True, stop_step=None, generate_outputs=outputs) is None
    return project


def read_sources(directory):
    return {path.name: path.read_text() for path in (directory / "vivado" / "src").iterdir()}


def test_only_whole_module_names_are_renamed():
    text = r"""
        module accelerator(accelerator_clock, my_cell); // module clock
          \accelerator.unit  unit (.clock(\x.cell$1 ));
        endmodule
        module \accelerator.unit (clock); cell #(.N(1)) \cell$1  (); cell_2 b (); LUT2 c (); endmodule module cell;
    """
    expected = r"""
        module net(accelerator_clock, my_cell); // module clock
          \net.unit  unit (.clock(\x.cell$1 ));
        endmodule
        module \net.unit (clock); net_cell #(.N(1)) \cell$1  (); cell_2 b (); LUT2 c (); endmodule module net_cell;
    """
    assert apply_ip_name({"accelerator.v": text}, "net") == {"net.v": expected}


def test_every_module_has_the_prefix(zynq, renamed):
    for name, directory in ("accelerator", zynq.directory), (IP_NAME, renamed.output):
        sources = read_sources(directory)
        modules = re.findall(r"^\s*module \\?([\w.$]+)", "\n".join(sources.values()), re.MULTILINE)
        assert sources.keys() == {f"{name}.v", f"{name}_cells.v", f"{name}_shell.v"}
        assert {name, f"{name}_shell"} < set(modules) and all(module.startswith(name) for module in modules)
        assert all(path.read_text() == sources[path.name] for path in (directory / "rtl").iterdir())


def test_two_builds_run_in_one_verilator_design(zynq, renamed, tmp_path):
    """Each build's own testbench runs inside one top module, which supplies the clock and ends the simulation."""
    files = read_sources(zynq.directory) | read_sources(renamed.output)
    for name, directory in ("accelerator", zynq.directory), (IP_NAME, renamed.output):
        kit = {path.name: path.read_text() for path in (directory / "integration").iterdir()}
        write_files(tmp_path, kit)
        testbench = re.sub(r'`include "(.*)"', lambda match, kit=kit: kit[match[1]], kit[f"{name}_testbench.sv"])
        testbench = testbench.replace("always #5 clock = !clock;", "always @(testbench.clk) clock = testbench.clk;")
        files[f"{name}_testbench.sv"] = testbench.replace("$finish;", "idle_cycles <= TIMEOUT_CYCLES + 1;")
    files["top.sv"] = f"module testbench (input clk); accelerator_testbench a (); {IP_NAME}_testbench b (); endmodule"
    files["main.cpp"] = """
        #include "Vtestbench.h"
        int main() { Vtestbench top; for (int edge = 0; edge < 100000; edge++) { top.clk = edge % 2; top.eval(); } }
    """
    program = compile_program(files, ["-DBITFOLD_PORTABLE", "-Werror-MODDUP"], "-O0")
    assert process.run_program("The simulation", [program], tmp_path).count("PASS") == 2


def test_renamed_build_runs(renamed):
    images, scores = renamed.directory / "images.npy", renamed.directory / "scores.npy"
    np.save(images, renamed.images)
    assert renamed.run_command("run", renamed.output, "--input", images, "--output", scores) is None
    np.testing.assert_array_equal(np.load(scores), renamed.scores)
    with SimulatedBoard.open(renamed.output) as board:
        np.testing.assert_array_equal(Driver(renamed.output / "deploy", board)(renamed.images), renamed.scores)


def test_resumed_build_follows_the_name(built):
    assert built.build(ip_name=IP_NAME, start_step="synthesize", stop_step="synthesize") is None
    assert "'ip_name' has changed" in built.report["notes"][0] and built.report["synthesized"]["luts"] > 0
    assert {path.name for path in (built.output / "rtl").iterdir()} == {f"{IP_NAME}.v", f"{IP_NAME}_cells.v"}
    assert built.build(ip_name=IP_NAME, start_step="synthesize", stop_step="synthesize") is None
    assert not built.report["notes"]


@pytest.mark.parametrize(
    "name", ["", "2net", "my net", "a.b", "a]; exec x", "é", "module", "logic", "LUT6", "ap_clk", "system", "x" * 49]
)
def test_invalid_name_is_refused(project, name):
    assert "key 'ip_name'" in project.build(ip_name=name)
