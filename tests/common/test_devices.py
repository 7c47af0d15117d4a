import pytest

from bitfold.common.boards import BOARDS
from bitfold.common.devices import DEVICES, Device, has_package_and_speed_grade
from bitfold.runtime.errors import BitfoldError


@pytest.mark.parametrize(
    ("part", "expected_name"),
    [
        ("xc7a100tcsg324-1", "xc7a100t"),
        ("xc7a35ticsg324-1L", "xc7a35t"),
        ("xc7k70tlfbg676-2L", "xc7k70t"),
        ("xc7s100fgga676-2", "xc7s100"),
        ("xc7s6ftgb196-1IL", "xc7s6"),
        ("xc7z007sclg400-1", "xc7z007s"),
        ("xa7z020clg484-1Q", "xc7z020"),
        ("xq7z045rf676-2I", "xc7z045"),
        ("xqrku060-cna1509-1M-m", "xcku060"),
        ("xaau10p-ffvb676-1-i", "xcau10p"),
        ("xczu3teg-sfvc784-1-e", "xczu3teg"),
        ("xczu3eg-sbva484-1-i", "xczu3eg"),
        ("xcvu9p_CIV-flgb2104-2-e", "xcvu9p"),
        ("xc7vx690t_CIVffg1157-1", "xc7vx690t"),
        ("xcu25-ffvc1760-2L-e", "xcu25"),
        ("XCU250-FIGD2104-2L-E", "xcu250"),
        ("xcu280-fsvh2892-2L-e-es1", "xcu280"),
    ],
)
def test_vivado_part_names_are_parsed(part, expected_name):
    assert Device.from_part(part).name == expected_name
    assert has_package_and_speed_grade(part)


@pytest.mark.parametrize("part", ["xc7z020", "xc7z020clg400", "XC7Z020-1CLG400C"])
def test_incomplete_part_names_identify_only_the_device(part):
    assert Device.from_part(part).name == "xc7z020"
    assert not has_package_and_speed_grade(part)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("xc7a100csg324-1", "nearest devices are xc7a100t"),
        ("xc7z0200clg400-1", "nearest devices are xc7z020"),
        ("xc7z020garbage", "nearest devices are xc7z020"),
        ("7z020clg400-1", "nearest devices are xc7z020"),
        ("xczu9ev-ffvb1156-2-e", "xczu9eg"),
        ("xcu2500-figd2104-2L-e", "nearest devices are xcu250"),
        ("xcvc1902-vsva2197-2MP-e-S", "is a Versal"),
        ("LFE5U-85F", "7-series, UltraScale and UltraScale"),
    ],
)
def test_unknown_part_is_refused_with_the_nearest_devices(part, message):
    with pytest.raises(BitfoldError, match=message):
        Device.from_part(part)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("xc7z020", (53_200, 106_400, 280, 0, 220, 4, True)),
        ("xc7a100t", (63_400, 126_800, 270, 0, 240, 4, False)),
        ("xcku040", (242_400, 484_800, 1_200, 0, 1_920, 8, False)),
        ("xck26", (117_120, 234_240, 288, 64, 1_248, 8, True)),
        ("xczu9eg", (274_080, 548_160, 1_824, 0, 2_520, 8, True)),
        ("xcu250", (1_728_000, 3_456_000, 5_376, 1_280, 12_288, 8, False)),
    ],
)
def test_device_resources(name, expected):
    keys = ("luts", "flip_flops", "bram18", "urams", "dsps", "carry_width", "has_processor")
    assert tuple(getattr(DEVICES[name], key) for key in keys) == expected


def test_each_row_agrees_with_its_device_name():
    for name, device in DEVICES.items():
        is_ultrascale = name[:4] in ("xcku", "xcvu") and name[-1].isdigit()
        assert device.family == ("xc7" if name.startswith("xc7") else "xcu" if is_ultrascale else "xcup")
        assert device.has_processor == name.startswith(("xc7z", "xczu", "xck2"))
        assert device.family == "xcup" or device.urams == 0
        assert device.source.startswith("DS") and Device.from_part(name) is device


def test_each_board_has_a_complete_part_and_board_files_if_it_has_a_processor():
    for board in BOARDS.values():
        assert has_package_and_speed_grade(board.part)
        assert bool(board.board_files) == Device.from_part(board.part).has_processor
        assert board.crystal_mhz is None or board.part.startswith("xc7z")
