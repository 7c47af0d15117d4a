"""`bitfold download`, from a server on loopback."""

import hashlib
import shutil
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest

from bitfold.commands import download as command
from bitfold.runtime.errors import BitfoldError
from bitfold.training.gtsrb import load_test_images


@pytest.fixture
def serve_archives(gtsrb_root, tmp_path, monkeypatch):
    """Yields a function that takes the MD5 sum of each archive, by name, and makes those archives GTSRB's."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    shutil.make_archive(tmp_path / "images", "zip", gtsrb_root, "GTSRB")
    shutil.make_archive(tmp_path / "labels", "zip", gtsrb_root, "GT-final_test.csv")
    (tmp_path / "truncated.zip").write_bytes((tmp_path / "images.zip").read_bytes()[:999])
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()

        def set_archives(**sums):
            archives = {f"http://127.0.0.1:{server.server_port}/{name}.zip": md5 for name, md5 in sums.items()}
            monkeypatch.setattr(command, "ARCHIVES", {"gtsrb": archives})

        yield set_archives
        server.shutdown()


def test_the_download_is_what_training_reads_and_is_not_overwritten(serve_archives, tmp_path):
    serve_archives(images=hashlib.md5((tmp_path / "images.zip").read_bytes()).hexdigest(), labels=None)
    command.download(["GTSRB"], tmp_path / "data")
    serve_archives(missing=None)
    command.download(["gtsrb"], tmp_path / "data")

    assert load_test_images(tmp_path / "data/gtsrb").labels.tolist() == [38, 1, 14, 14, 1, 38]
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["gtsrb"]
    with pytest.raises(BitfoldError, match="Did you mean 'gtsrb'"):
        command.download(["gtrsb"], tmp_path / "data")


@pytest.mark.parametrize(("name", "md5"), [("missing", None), ("truncated", None), ("images", "0" * 32)])
def test_a_failed_download_leaves_nothing(name, md5, serve_archives, tmp_path):
    serve_archives(labels=None, **{name: md5})
    with pytest.raises(BitfoldError, match=f"Cannot download http.*/{name}.zip"):
        command.download(["gtsrb"], tmp_path / "data")
    assert not any((tmp_path / "data").iterdir())
