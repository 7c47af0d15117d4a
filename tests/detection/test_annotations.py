from pathlib import Path

import pytest

from bitfold.detection.annotations import read_annotations
from bitfold.detection.file_matching import match_names_to_files
from bitfold.runtime.boxes import Boxes
from bitfold.runtime.errors import BitfoldError
from bitfold.training.box_metrics import measure_detections
from bitfold.training.sign_data import CLASS_NAMES

IMAGE = Path("images/a.jpg")


@pytest.mark.parametrize(
    "text",
    [
        "a.ppm;1;2;30;40;14\n",
        "\ufeffMy signs, 2024\r\n\r\nFile, Left, Top, Right, Bottom, Class\r\nscenes\\A.JPG, 1, 2, 30.0, 40, Stop,\r\n",
        "filename\twidth\theight\tclass\txmin\tymin\txmax\tymax\na.png\t99\t99\t14\t1\t2\t30\t40\n",
        "a;1;2;30;40;14\na.ppm;1;2;30;40;stop",
    ],
)
def test_table_dialects_give_the_same_boxes(tmp_path, text):
    (tmp_path / "gt.txt").write_text(text, "utf-8")
    annotations = read_annotations(tmp_path / "gt.txt", CLASS_NAMES, [IMAGE])
    assert (list(annotations.boxes), annotations.problems) == ([IMAGE], [])
    assert annotations.boxes[IMAGE].edges.tolist() == [[1, 2, 31, 41]]
    assert annotations.boxes[IMAGE].labels.tolist() == [CLASS_NAMES.index("stop")]


@pytest.mark.parametrize(("classes", "label"), [(CLASS_NAMES, 5), (["sign", "background"], 0), (["cat", "dog"], 1)])
def test_class_number_is_sign_id_only_for_sign_models(tmp_path, classes, label):
    (tmp_path / "gt.txt").write_text("a.ppm;1;2;30;40;1\n")
    assert read_annotations(tmp_path / "gt.txt", classes, [IMAGE]).boxes[IMAGE].labels.tolist() == [label]


@pytest.mark.parametrize("row", ["b;1;2;3;14", "b;1;x;3;4;14", "b;9;2;3;4;14", "b;1;2;3;4;43", ";1;2;3;4;14"])
def test_invalid_row_is_reported_and_other_rows_kept(tmp_path, row):
    (tmp_path / "gt.txt").write_text(f"{row}\na.ppm;1;2;30;40;14\n")
    annotations = read_annotations(tmp_path / "gt.txt", CLASS_NAMES, [IMAGE])
    (problem,) = annotations.problems
    assert "gt.txt, line 1:" in problem
    assert list(annotations.boxes) == [IMAGE]


@pytest.mark.parametrize(
    ("text", "message"), [("file,x,y,w,h,class\na,1,2,30,40,14", "column named left"), ("a 1 2 3 4 14", "no boxes")]
)
def test_table_with_other_columns_is_refused(tmp_path, text, message):
    (tmp_path / "gt.txt").write_text(text)
    with pytest.raises(BitfoldError, match=message):
        read_annotations(tmp_path / "gt.txt", CLASS_NAMES, [IMAGE])


def match_names(directory, names, files, other_files=""):
    """The arguments are space-separated paths. Every file has its own content."""
    for file in f"{files} {other_files}".split():
        (directory / file).parent.mkdir(parents=True, exist_ok=True)
        (directory / file).write_text(file)
    matches = match_names_to_files(names.split(), [directory / file for file in files.split()], directory / "gt.txt")
    return " ".join(str(file.relative_to(directory)) if file else "-" for file in matches.values())


@pytest.mark.parametrize(
    ("names", "files", "other_files", "expected"),
    [
        ("day/1.jpg night/1.jpg", "day/1.jpg night/1.jpg", "", "day/1.jpg night/1.jpg"),
        (r"C:\old\Night\1.ppm C:\old\Day\1.ppm", "day/1.jpg night/1.jpg", "", "night/1.jpg day/1.jpg"),
        ("./a/x/1 b/x/1", "new/a/x/1.jpg new/b/x/1.jpg", "", "new/a/x/1.jpg new/b/x/1.jpg"),
        ("day/1.jpg night/1.jpg", "day/1.jpg", "night/1.jpg", "day/1.jpg -"),
        ("day/2.jpg night/1.jpg", "day/1.jpg day/2.jpg", "", "day/2.jpg -"),
        ("day/1.jpg day/2.jpg", "day/1.jpg night/2.jpg", "", "day/1.jpg -"),
        ("1.jpg night/1.jpg", "1.jpg night/1.jpg", "", "1.jpg night/1.jpg"),
        ("1.jpg night/1.jpg", "night/1.jpg", "1.jpg", "- night/1.jpg"),
        ("1.png 1.jpg", "x/1.jpg x/1.png", "", "x/1.png x/1.jpg"),
        ("1.png 1.jpg", "x/1.jpg", "", "- x/1.jpg"),
        ("a.jpg A.jpg", "x/A.jpg x/a.jpg", "", "x/a.jpg x/A.jpg"),
        ("moved/1.ppm", "x/1.jpg", "", "x/1.jpg"),
        ("v1.1 v1.2", "x/v1.1.jpg x/v1.2.jpg", "", "x/v1.1.jpg x/v1.2.jpg"),
    ],
)
def test_directory_and_suffix_select_among_equal_stems(tmp_path, names, files, other_files, expected):
    assert match_names(tmp_path, names, files, other_files) == expected


@pytest.mark.parametrize(
    ("names", "files", "other_files"),
    [
        ("1.jpg", "day/1.jpg night/1.jpg", ""),
        ("1.ppm", "x/1.jpg x/1.png", ""),
        ("day/1.jpg night/1.jpg", "x/1.jpg", ""),
        ("1.ppm 1.png", "x/1.jpg", ""),
        ("night/1.jpg", "day/1.jpg", "night/1.jpg"),
    ],
)
def test_ambiguous_name_is_refused(tmp_path, names, files, other_files):
    with pytest.raises(BitfoldError, match=r"gt\.txt: .*1\.\w+'.* in the table"):
        match_names(tmp_path, names, files, other_files)


def test_match_requires_class_and_position_and_counts_each_object_once():
    truth = Boxes.of([[0, 0, 10, 10, 1, 0], [20, 0, 30, 10, 1, 1], [40, 0, 50, 10, 1, 2], [60, 0, 70, 10, 1, 3]])
    duplicates, wrong_class = [[0, 0, 10, 10, 0.5, 0], [0, 0, 10, 9, 0.9, 0]], [20, 0, 30, 10, 0.9, 0]
    at_min_iou, below_min_iou = [40, 0, 45, 10, 0.9, 2], [60, 0, 64.9, 10, 0.9, 3]
    detected, empty = Boxes.of([*duplicates, wrong_class, at_min_iou, below_min_iou]), Boxes.of([])
    metrics = measure_detections([(detected, truth), (detected[:1], empty), (empty, truth[:1])])
    assert (metrics.precision, metrics.recall, metrics.position_blind_recall) == (2 / 6, 2 / 5, 3 / 5)
    assert measure_detections([(empty, empty)]).precision is None
