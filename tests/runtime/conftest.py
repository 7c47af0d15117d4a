from zipfile import ZipFile

import numpy as np
import pytest
from PIL import Image


@pytest.fixture(scope="session")
def real_frames(shared_directory):
    """(colour, depth) pairs from a Kinect: objects of many sizes, and hands with 18% holes."""
    with ZipFile(shared_directory / "data/washington_rgbd_subset.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.endswith("_crop.png"))[::12]
        objects = [
            tuple(np.asarray(Image.open(archive.open(file))) for file in (name, name.replace("_crop", "_depthcrop")))
            for name in names
        ]
    with np.load(shared_directory / "data/asl_rgbd32.npz") as hands:
        return objects + list(zip(hands["images"][::50], hands["depth"][::50], strict=True))
