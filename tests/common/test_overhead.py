import pytest

from bitfold.common.overhead import estimate_shell
from bitfold.hardware.shell.top import SHELL_TOP, generate_shell_verilog
from bitfold.runtime.driver.interface import Interface
from bitfold.runtime.driver.packing import Port
from bitfold.synthesis.yosys import synthesize_rtl

# It stands in for the accelerator with no logic of its own, and gives each output bit a different source.
CORE = """
module accelerator (
  input ap_clk, ap_rst_n, s_axis_0_tvalid, m_axis_0_tready, input [{input_bits} - 1:0] s_axis_0_tdata,
  output s_axis_0_tready, m_axis_0_tvalid, m_axis_0_tlast, output reg [{output_bits} - 1:0] m_axis_0_tdata
);
  assign {{s_axis_0_tready, m_axis_0_tvalid, m_axis_0_tlast}} = {{m_axis_0_tready, s_axis_0_tvalid, ap_rst_n}};
  always @(posedge ap_clk) m_axis_0_tdata <= {{m_axis_0_tdata, s_axis_0_tdata}};
endmodule
"""


def measure_shell(input_bytes, output_bytes, word_bytes):
    """Return the shell's estimated and synthesized resources. `output_bytes` is at least `input_bytes`."""
    inputs, outputs = (
        (Port("x", (32, 32, input_bytes), input_bytes, 0, 255),),
        (Port("y", (5, 5, output_bytes), output_bytes, 0, 255),),
    )
    rtl = generate_shell_verilog(Interface("0123456789abcdef", word_bytes, inputs, outputs, 100, 1024, 1024))
    rtl["core.v"] = CORE.format(input_bits=8 * input_bytes, output_bits=8 * output_bytes)
    synthesized = synthesize_rtl(rtl, "xc7", SHELL_TOP).cost
    synthesized.flip_flops -= 8 * output_bytes  # the core's
    return estimate_shell(inputs, outputs, word_bytes), synthesized


def test_shell_estimate_is_near_synthesis():
    estimated, synthesized = measure_shell(5, 27, 16)
    assert estimated.occupied_luts == pytest.approx(synthesized.occupied_luts, rel=0.25)
    assert estimated.flip_flops == pytest.approx(synthesized.flip_flops, rel=0.15)
