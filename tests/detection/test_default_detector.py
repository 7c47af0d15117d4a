from zipfile import ZipFile

from PIL import Image, ImageDraw, ImageFont

RED, BLUE = (200, 30, 35), (20, 70, 170)


def test_synthetic_signs_are_detected_with_default_options(detect, tmp_path):
    """Drawn four times too large, and scaled down to smooth the edges."""
    image = Image.new("RGB", (1600, 1000), (90, 110, 80))
    canvas = ImageDraw.Draw(image)
    canvas.ellipse((100, 100, 179, 179), "white", RED, 10)
    canvas.text((140, 140), "50", "black", ImageFont.load_default(42), "mm", stroke_width=1)
    canvas.polygon([(400, 300), (640, 300), (520, 508)], "white", RED, 26)
    canvas.ellipse((900, 200, 1499, 799), BLUE, "white", 12)
    canvas.polygon([(1200, 250), (1330, 450), (1245, 450), (1245, 740), (1155, 740), (1155, 450), (1070, 450)], "white")
    image.reduce(4).save(tmp_path / "a.png")
    (tmp_path / "gt.txt").write_text("a;25;25;44;44;speed limit\na;100;75;159;126;give way\na;225;50;374;199;mandatory")
    error, results = detect(tmp_path / "a.png", "--annotations", tmp_path / "gt.txt", model=None)
    assert (error, results["measure"]["precision"], results["measure"]["recall"]) == (None, 1, 1)


def test_precision_and_recall_on_real_scenes(detect, tmp_path, shared_directory):
    with ZipFile(shared_directory / "data/gtsdb_test.zip") as files:
        files.extractall(tmp_path, [name for name in files.namelist() if "0060" in name or name.endswith("gt.txt")])
    scenes = sorted(tmp_path.rglob("*.jpg"))[:6]
    _, results = detect(*scenes, "--annotations", next(tmp_path.rglob("gt.txt")), "--no-draw", model=None)
    assert results["measure"]["objects"] >= 5
    assert min(results["measure"]["precision"], results["measure"]["recall"]) >= 0.8
