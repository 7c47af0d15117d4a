import json

import jsonschema
import pytest

from bitfold.api import BitfoldError, Config
from bitfold.builder.config_schema import format_schema

ZYNQ_7000 = {"board": "Cam", "fpga_part": "xc7z015clg485-1", "crystal_mhz": 33.333}
ZYNQ_ULTRASCALE = {"board": "Cam", "fpga_part": "xczu4ev-sfvc784-1-e"}


def create_config(**fields):
    return Config.from_fields({"model_path": "model.onnx"} | fields)


@pytest.mark.parametrize(
    ("fields", "name", "word_bytes", "crystal_mhz"),
    [
        ({"board": "arty z7 20"}, "Arty-Z7-20", 8, None),
        ({"board": "kr260_som"}, "KR260", 16, None),
        ({"board": "Zybo-Z7-20"}, "Zybo-Z7-20", 8, 100 / 3),
        ({"board": "ZedBoard", "crystal_mhz": 50}, "ZedBoard", 8, 50),
        ({"board": "Alveo U250", "shell_flow_type": "vitis_alveo"}, "U250", None, None),
        ({"board": "Arty-A7-100"}, "Arty-A7-100", None, None),
        (ZYNQ_7000, "Cam", 8, 33.333),
        (ZYNQ_ULTRASCALE | {"crystal_mhz": 33.33}, "Cam", 16, None),
        (ZYNQ_ULTRASCALE | {"board": "ZCU103", "board_part": "acme.com:zcu103:part0"}, "ZCU103", 16, None),
        ({"board": "Cam", "fpga_part": "xc7k325tffg900-2"}, "Cam", None, None),
    ],
)
def test_board_gets_a_driver_only_with_a_zynq(fields, name, word_bytes, crystal_mhz):
    config = create_config(**fields)
    assert (config.board, config.board_definition.crystal_mhz) == (name, crystal_mhz)
    assert (config.processor and config.processor.word_bytes) == word_bytes
    assert ("deploy" in config.steps) == bool(word_bytes)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"board": "Arty-Z7"}, "Did you mean 'Arty-Z7-.0' or 'Arty-Z7-.0'"),
        ({"board": "Cam"}, "Use one of: .* also needs 'fpga_part'"),
        ({"board": "Zedbord", "fpga_part": "xc7z020clg484-1"}, "Did you mean 'ZedBoard'"),
        ({"board": "KV26O", "fpga_part": "xck26-sfvc784-2LV-c"}, "Did you mean 'KV260'"),
        ({"board": "xc7a100tcsg324-1"}, "Give it as 'fpga_part'"),
        ({"fpga_part": "kr260"}, "Give it as 'board'"),
        ({"board": "VCK190"}, "has a Versal"),
        ({"board": "U250", "generate_outputs": "bitfile", "shell_flow_type": "vitis_alveo"}, "the U250 has none"),
        ({"board": "U250", "crystal_mhz": 50}, "has none. Remove it"),
        (ZYNQ_7000 | {"board": None}, "'crystal_mhz' describes a board"),
        (ZYNQ_7000 | {"crystal_mhz": None}, "needs 'crystal_mhz'"),
        (ZYNQ_7000 | {"crystal_mhz": 33_333_333}, "from 30 to 60"),
        (ZYNQ_7000 | {"fpga_part": "xc7z015"}, "lacks the package or speed grade"),
        (ZYNQ_7000 | {"board": 'a} {"b'}, "is no board name"),
        (ZYNQ_7000 | {"board_part": "a:b:[c]"}, "not the name of a board file"),
        (ZYNQ_7000 | {"board_preset_file": "absent.tcl"}, "Cannot read absent.tcl"),
        (ZYNQ_7000 | {"board_preset_file": json.__file__}, "is not a processor preset"),
        (ZYNQ_ULTRASCALE | {"crystal_mhz": 50}, "assumes 33.333"),
        ({"board": "KV260", "max_luts": -1}, "key 'max_luts'"),
        ({"board": "KV260", "max_dsps": False}, "key 'max_dsps'"),
        ({"board": "KV260", "max_bram18": 0.5}, "key 'max_bram18'"),
    ],
)
def test_invalid_board_keys_are_refused(fields, message):
    with pytest.raises(BitfoldError, match=message):
        create_config(**fields)


def test_retargeting_drops_the_keys_of_a_custom_board():
    config = create_config(**ZYNQ_7000)
    for name, part, crystal_mhz in [("Cam", "xc7z015clg485-1", 33.333), ("Pynq-Z2", "xc7z020clg400-1", None)]:
        retargeted = create_config(**config.get_board_keys(name))
        assert (retargeted.part, retargeted.board_definition.crystal_mhz) == (part, crystal_mhz)
    assert create_config(**config.get_board_keys("xc7z020clg400-1")).processor is None


def test_schema_accepts_an_unknown_board_only_with_a_part():
    validator = jsonschema.Draft202012Validator(json.loads(format_schema()))
    assert validator.is_valid(ZYNQ_7000 | {"max_dsps": 0}) and validator.is_valid({"board": "KR260"})
    assert not validator.is_valid({"board": "Cam"})
