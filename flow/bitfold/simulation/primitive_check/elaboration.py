"""Elaborates both forms of each cell with Yosys, for every parameter set that the design instantiates."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from bitfold.simulation.primitive_check.forms import Forms
from bitfold.synthesis import yosys

type Bit = int | str  # a net's number, or one of the constants "0", "1", "x" and "z"
type Json = dict[str, Any]

COMBINATIONAL_PRIMITIVES = (*(f"LUT{size}" for size in range(1, 7)), "LUT6_2", "CARRY4", "CARRY8", "MUXF7", "MUXF8")
DUAL_CARRY8 = "CARRY8_DUAL_CY4"  # the model of a CARRY8 whose halves are separate chains
# The prover reads these word-level operators directly. Yosys lowers every other one to gates.
WORD_OPERATORS = ("$and", "$or", "$xor", "$not", "$mux", "$mem_v2")


class Netlist:
    """A flat module in Yosys's JSON format. Instances of primitives are leaves."""

    def __init__(self, module: Json) -> None:
        self.gates: list[Json] = list(module["cells"].values())
        for gate in self.gates:
            if gate["type"] == "CARRY8" and gate["parameters"] == {"CARRY_TYPE": "DUAL_CY4"}:
                gate.update(type=DUAL_CARRY8, parameters={})
        self.inputs, self.outputs = (
            {name: port["bits"] for name, port in module["ports"].items() if (port["direction"] == "input") == is_input}
            for is_input in (True, False)
        )


@dataclass(frozen=True)
class Instance:
    parent: str  # the module that contains it
    inputs: Mapping[str, list[Bit]]  # the parent's nets; two pins that always carry one value have one net


@dataclass(frozen=True)
class Cell:
    """A cell's module with one set of parameter values."""

    name: str
    parameters: Mapping[str, str]  # binary digits
    portable: Netlist
    primitive: Netlist
    instances: list[Instance]

    @cached_property
    def clock_port(self) -> str | None:
        clock_nets = [gate["connections"]["CLK"] for gate in self.portable.gates if gate["type"] == "$dff"]
        return next((name for name, bits in self.portable.inputs.items() if bits in clock_nets), None)

    @property
    def label(self) -> str:
        values = ", ".join(f"{name}={int(digits, 2)}" for name, digits in self.parameters.items())
        return f"'{self.name}' ({values})" if values else f"'{self.name}'"


def elaborate_cells(forms: Forms, top: str, directory: Path) -> tuple[list[Cell], dict[str, Netlist]]:
    """Return the design's cells, and the models of the combinational primitives by name."""
    # Yosys derives one module for each parameter set, under the same name in both forms.
    script = ["read_verilog models.v", "write_json models.json", "design -reset", "read_verilog wiring.v"]
    script += ["delete p:* t:$*", "design -save wiring"]  # of the wiring, only the nets and instances matter
    for form in ("portable", "primitive"):
        script += [
            "design -load wiring",
            f"read_verilog -defer -noblackbox {form}.v",
            f"hierarchy -top {top}",
            "proc -noopt -norom",
            "flatten -noscopeinfo A:cell_name",
            "opt_expr -keepdc A:cell_name m:* %m %i",  # makes the enables of a table's `initial` block constant
            "memory_collect A:cell_name",
            "select -set combinational A:cell_name t:$dff %m %d",
            f"techmap @combinational t:$* %i {' '.join(f't:{operator} %d' for operator in WORD_OPERATORS)}",
            f"json -o {form}.json {'A:cell_name' if form == 'primitive' else ''}",
        ]
    files = {
        "models.v": _read_models(),
        "wiring.v": "\n".join(forms.wiring.values()),
        "portable.v": _join_modules(forms.portable, forms),
        "primitive.v": _join_modules(forms.primitive, forms),
    }
    yosys.run_script(script, files, directory)
    models, portable, primitive = (
        json.loads((directory / f"{name}.json").read_bytes())["modules"] for name in ("models", "portable", "primitive")
    )
    netlists = {key: Netlist(module) for key, module in portable.items() if "cell_name" in module["attributes"]}
    instances = defaultdict(list)
    for parent, module in portable.items():
        if parent not in netlists:
            for key, inputs in _resolve_instance_inputs(module, netlists):
                instances[key].append(Instance(parent.removeprefix(f"{top}."), inputs))
    cells = [
        Cell(
            portable[key]["attributes"]["cell_name"],
            portable[key].get("parameter_default_values", {}),
            netlists[key],
            Netlist(primitive[key]),
            instances[key],
        )
        for key in instances
    ]
    return cells, {name: Netlist(module) for name, module in models.items()}


def _join_modules(modules: Mapping[str, str], forms: Forms) -> str:
    return "\n".join(
        f'(* cell_name = "{name}" *) ' * (name in forms.cell_names) + text for name, text in modules.items()
    )


def _read_models() -> str:
    """Return Yosys's models with INIT as an input port, so that each is elaborated once and not once for each INIT."""
    library = yosys.get_primitive_models_path().read_text()
    models = re.findall(rf"^module (?:{'|'.join(COMBINATIONAL_PRIMITIVES)})\b.*?^endmodule", library, re.DOTALL | re.M)
    carry8 = next(model for model in models if model.startswith("module CARRY8"))
    models.append(carry8.replace("CARRY8", DUAL_CARRY8).replace('"SINGLE_CY8"', '"DUAL_CY4"'))
    return re.sub(r"\);\s*parameter (\[\d+:0\] INIT) = 0;", r", input \1);", "\n".join(models))


def _resolve_instance_inputs(parent: Json, netlists: Mapping[str, Netlist]) -> list[tuple[str, dict[str, list[Bit]]]]:
    """Return each cell instance's type and input nets, traced back through the cells that only replicate bits."""
    instances = [(gate["type"], gate["connections"]) for gate in parent["cells"].values() if gate["type"] in netlists]
    sources: dict[Bit, Bit] = {}
    for key, connections in instances:
        if not (netlist := netlists[key]).gates:
            nets = {
                pin: net
                for port, pins in netlist.inputs.items()
                for pin, net in zip(pins, connections.get(port, ()), strict=False)
            }
            for port, pins in netlist.outputs.items():
                pairs = zip(pins, connections.get(port, ()), strict=False)
                sources |= {net: nets[pin] for pin, net in pairs if pin in nets}
    return [
        (key, {port: [sources.get(net, net) for net in connections.get(port, ())] for port in netlists[key].inputs})
        for key, connections in instances
    ]
