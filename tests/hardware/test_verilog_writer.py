import operator
import subprocess

from amaranth.hdl import Cat, Const, Signal, signed

from bitfold.hardware.circuit import Circuit
from bitfold.hardware.verilog import convert_to_verilog
from bitfold.simulation.verilator import require_verilator

OPERATORS = [getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne", "add", "sub")]
TESTBENCH = """
module testbench;
  reg [2:0] x;
  wire [{top}:0] y;
  integer i;
  operators dut (.x(x), .y(y));
  initial for (i = 0; i < 8; i = i + 1) begin x = i; #1 $display("%0d", y); end
endmodule
"""


def apply_operators(unsigned_x, signed_x, constants):
    pairs = [(x, constant) for x in (unsigned_x, signed_x) for constant in constants]
    return [apply(*pair[::order]) for apply in OPERATORS for pair in pairs for order in (1, -1)]


def test_operators_of_mixed_widths_keep_their_values_and_pass_lint(tmp_path):
    circuit, x, constants = Circuit({}), Signal(3, name="x"), [0, 1, 3, 7, 8, -1, -4]
    results = apply_operators(x, x.as_signed(), list(map(Const, constants)))
    words = [Signal(signed(8)) for _ in results]
    for word, result in zip(words, results, strict=True):
        circuit.drive(word, result)
    y = circuit.add_wire(Cat(words), "y")
    (tmp_path / "operators.v").write_text(convert_to_verilog(circuit, "operators", [x, y]))
    (tmp_path / "testbench.v").write_text(TESTBENCH.format(top=len(y) - 1))

    subprocess.run([require_verilator(), "--lint-only", "operators.v"], cwd=tmp_path, check=True)
    subprocess.run(["iverilog", "-g2012", "testbench.v", "operators.v"], cwd=tmp_path, check=True)
    lines = subprocess.run(["vvp", "a.out"], cwd=tmp_path, check=True, capture_output=True, text=True).stdout.split()

    expected = [bytes(int(v) % 256 for v in apply_operators(k, k - 8 * (k > 3), constants)) for k in range(8)]
    assert [int(line).to_bytes(len(words), "little") for line in lines] == expected
