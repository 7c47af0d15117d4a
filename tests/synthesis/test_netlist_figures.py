"""Hand-made netlists, whose figures are known."""

import pytest

from bitfold.synthesis.netlist import Netlist


def parse_netlist(*cells, outputs=""):
    lines = [line if line.startswith(".") else f".subckt {line}" for line in cells]
    return Netlist.from_blif([f".outputs {outputs}", *lines])


def format_carry(name, selects, carry_in="$false", width=4):
    pins = " ".join(f"S[{k}]={net} O[{k}]={name}_o{k} CO[{k}]={name}_c{k}" for k, net in enumerate(selects))
    return f"CARRY{width} CI={carry_in} {pins}"


@pytest.mark.parametrize(
    ("cells", "expected_levels"),
    [
        (["FDRE C=clk D=a Q=b"], 0),
        (["LUT1 I0=a O=b", "INV I=b O=c", "FDRE C=clk D=c Q=d", "LUT1 I0=d O=e"], 2),
        ([f"LUT6_2 I0=a I4=n{k} O5=n{k + 1} O6=s{k}" for k in range(5)], 5),  # a ternary adder's ripple
        (["LUT1 I0=a O=b", format_carry("x", "bbbb"), format_carry("y", "aaaa", "x_c3"), "LUT1 I0=y_o0 O=c"], 2),
        (["LUT1 I0=a O=b", "MUXF7 I0=b I1=a S=a O=c", "LUT1 I0=c O=d"], 2),
        (["LUT1 I0=a O=b", "RAM64M ADDRA[0]=b ADDRB[0]=a DOA=c DOB=d", "LUT1 I0=c O=e"], 3),
        (["LUT1 I0=a O=b", "RAM64M ADDRA[0]=b ADDRB[0]=a DIB=b DOB=d", "LUT1 I0=d O=e"], 2),
        (["LUT1 I0=a O=b", "SRL16E CLK=clk A0=$true D=b Q=c", "LUT1 I0=c O=d"], 1),
        (["LUT1 I0=a O=b", "SRL16E CLK=clk A0=b D=a Q=c", "LUT1 I0=c O=d"], 3),
        (["LUT1 I0=a O=b", "RAMB18E1 ADDRARDADDR[4]=b DOADO[0]=c", "LUT1 I0=c O=d"], 1),
        (["LUT1 I0=a O=b", "DSP48E2 C[0]=b P[0]=c", ".param CREG 000", ".param PREG 001", "LUT1 I0=c O=d"], 1),
        (["LUT1 I0=a O=b", "DSP48E2 C[0]=b P[0]=c", ".param CREG 000", ".param PREG 000", "LUT1 I0=c O=d"], 2),
    ],
)
def test_levels_are_counted_by_pins(cells, expected_levels):
    assert parse_netlist(*cells).logic_levels == parse_netlist(*cells, outputs="e").logic_levels == expected_levels


def test_fan_out_counts_pins_except_clocks_and_constants():
    registers = [f"FDRE C=clk R=reset CE=$true D=a Q=q{k}" for k in range(3)]
    netlist = parse_netlist(*registers, "LUT2 I0=a I1=a O=b", "DSP48E1 CLK=clk C[0]=b")
    assert netlist.fan_outs == {"a": 5, "reset": 3, "b": 1}


@pytest.mark.parametrize(
    ("selects", "used_outputs", "expected_count"),
    [
        (["o6", "b", "c", "d"], "x_o3", 0),
        (["o6", "q", "q", "q"], "x_o3", 3),  # from flip-flops
        (["o5", "b", "c", "d"], "x_o3", 1),  # only O6 reaches S
        (["b", "b", "c", "d"], "x_o3", 1),  # a LUT is beside one position
        (["b", "$false", "$false", "$false"], "x_o1", 1),
        (["b", "$false", "$false", "$false"], "x_c0", 0),
    ],
)
def test_carry_position_without_its_own_lut_takes_a_route_through(selects, used_outputs, expected_count):
    luts = ["LUT6_2 I0=q O5=o5 O6=o6", *(f"LUT1 I0=q O={net}" for net in "bcd")]
    assert parse_netlist(*luts, format_carry("x", selects), outputs=used_outputs).route_through_luts == expected_count


def test_carry4_chains_are_paired_on_ultrascale():
    chain = [format_carry("x", "aaaa"), format_carry("y", "aaaa", "x_c3"), format_carry("z", "aaaa", "y_c3")]
    separate = [format_carry("u", "aaaa"), format_carry("v", "aaaa")]
    assert parse_netlist(*chain, *separate).count_carry_cells(4) == 5
    assert parse_netlist(*chain, *separate, format_carry("w", "a" * 8, width=8)).count_carry_cells(8) == 2 + 2 + 1
