import pytest

from bitfold.common import process
from bitfold.runtime.errors import BitfoldError
from bitfold.synthesis import yosys

PARITY = """
module parity (input clk, input [5:0] x, output reg y);
  reg [5:0] r;
  always @(posedge clk) begin r <= x; y <= ^r; end
endmodule
module accelerator (input ap_clk, input [5:0] x, output y);
  parity unit (ap_clk, x, y);
endmodule
"""


def test_figures_of_a_parity_register_are_cached_only_for_the_same_source(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    synthesis = yosys.synthesize_rtl({"accelerator.v": PARITY}, "xc7")
    assert (synthesis.cost.luts, synthesis.flip_flops, synthesis.largest_fan_out) == (1, 7, 1)
    assert 0.303 < synthesis.logic_delay_ns < 1.1  # a flip-flop's clock-to-output delay, plus one LUT

    def fail(*_):
        raise BitfoldError("Yosys ran again")

    monkeypatch.setattr(yosys, "run_script", fail)
    assert yosys.synthesize_rtl({"accelerator.v": PARITY}, "xc7") == synthesis
    monkeypatch.setattr(process, "compute_source_digest", lambda *_: "another version")
    with pytest.raises(BitfoldError, match="ran again"):
        yosys.synthesize_rtl({"accelerator.v": PARITY}, "xc7")


def test_design_without_an_arrival_time_is_an_error():
    with pytest.raises(BitfoldError, match="no arrival time"):
        yosys.synthesize_rtl({"accelerator.v": "module accelerator (output y); assign y = 0; endmodule"}, "xc7")


@pytest.mark.parametrize("warning", ["Module 'X' has no timing arcs!", "Cell type 'X' not recognised! Ignoring."])
def test_cell_that_timing_analysis_skips_is_an_error(warning):
    arrival = "Latest arrival time in 'accelerator' is 1250:"
    assert yosys.parse_logic_delay(arrival) == 1.25
    with pytest.raises(BitfoldError, match="cannot time"):
        yosys.parse_logic_delay(f"Warning: {warning}\n{arrival}")


NATIVE_CELLS = """
module accelerator (input ap_clk, input [47:0] x, output reg [7:0] sum, output reg [47:0] product);
  reg [47:0] r;
  wire [7:0] select, total;
  wire [8:0] ripple;
  wire [47:0] p;
  assign ripple[0] = r[8];
  genvar i;
  for (i = 0; i < 8; i = i + 1)  // O5 ignores I4, so the ripple is a false path
    LUT6_2 #(.INIT(64'h6996966900e800e8)) adder (
      .I0(r[i]), .I1(r[i + 9]), .I2(r[i + 18]), .I3(r[30]), .I4(ripple[i]), .I5(1'b1),
      .O5(ripple[i + 1]), .O6(select[i])
    );
  CARRY8 carry (.CI(1'b0), .CI_TOP(1'b0), .DI(r[7:0]), .S({select[7:1], r[0]}), .O(total));
  DSP48E2 #(.AREG(REGISTERS), .BREG(REGISTERS), .MREG(REGISTERS), .PREG(REGISTERS), .CREG(REGISTERS), .ADREG(0))
    multiplier (.CLK(ap_clk), .A(r[29:0]), .B(r[47:30]), .C(r), .CEP(1'b1), .RSTP(1'b0), .P(p));
  always @(posedge ap_clk) begin r <= x; sum <= total; product <= p; end
endmodule
"""


def test_ultrascale_cells_are_timed_and_counted_by_pins():
    registered, bare = (
        yosys.synthesize_rtl({"accelerator.v": NATIVE_CELLS.replace("REGISTERS", count)}, "xcup") for count in "10"
    )
    assert (registered.logic_levels, registered.carry_cells, registered.route_through_luts) == (8, 1, 1)
    assert (registered.cost.carry_bits, registered.cost.dsps) == (8, 1)
    # Clock to output, the first LUT, seven more from I4, and the last carry position.
    assert 0.303 + 0.642 + 7 * 0.238 + 0.227 <= registered.logic_delay_ns + 1e-9 < 3.1
    assert bare.logic_delay_ns == pytest.approx(0.303 + 2.970)  # through the multiplier, from A to PCOUT
