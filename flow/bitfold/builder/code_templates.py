"""Renders the templates of generated Verilog, C and shell code."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from bitfold.runtime.driver.interface import Interface
from bitfold.runtime.driver.packing import Port


def get_buses(interface: Interface) -> dict[str, Port]:
    """Return the inputs and then the outputs, by the prefix of their signals' names."""
    sides = {"s_axis": interface.inputs, "m_axis": interface.outputs}
    return {f"{side}_{index}": port for side, ports in sides.items() for index, port in enumerate(ports)}


def render_templates(package: str, file_names: dict[str, str], **fields: Any) -> dict[str, str]:
    """Return the text of each output file. `file_names` maps its name to a template in `package`'s templates/."""
    environment = Environment(
        loader=PackageLoader(package),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return {name: environment.get_template(template).render(fields) for name, template in file_names.items()}
