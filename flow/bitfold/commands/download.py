"""`bitfold download`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Argument, Option

from bitfold.common.user_files import suggest_name
from bitfold.runtime.errors import BitfoldError

_VOC = "https://thor.robots.ox.ac.uk/pascal/VOC"
_GTSRB = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370"
# Each set's archives at its authors' addresses, with their MD5 sums where those are published.
ARCHIVES: dict[str, dict[str, str | None]] = {
    "gtsrb": {
        f"{_GTSRB}/GTSRB_Final_Training_Images.zip": "f33fd80ac59bff73c82d25ab499e03a3",
        f"{_GTSRB}/GTSRB_Final_Test_Images.zip": "c7e4e6327067d32654124b0fe9e82185",
        f"{_GTSRB}/GTSRB_Final_Test_GT.zip": "fe31e9c9270bbcd7b84b7f21a9d9d9e5",
    },
    "gtsdb": {"https://sid.erda.dk/public/archives/ff17dc924eba88d5d01a807357d6614c/FullIJCNN2013.zip": None},
    "belgiumts": {"https://btsd.ethz.ch/shareddata/BelgiumTSC/BelgiumTSC_Training.zip": None},
    "cifar10": {"https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
    "voc": {f"{_VOC}/voc2012/VOCtrainval_11-May-2012.tar": "6cd6e144f989b92b3379bac3b3de84fd"},
}


def download(
    names: Annotated[list[str], Argument(help=f"Any of: {', '.join(ARCHIVES)}.")],
    output_dir: Annotated[Path, Option(help="Each set goes into a subdirectory of its name.")] = Path("data"),
) -> None:
    """Download and unpack public data sets, from their authors' sites. Their terms apply."""
    for name in names:
        if name.lower() not in ARCHIVES:
            raise BitfoldError(f"There is no data set '{name}'. {suggest_name(name, ARCHIVES)}")
    for name in map(str.lower, names):
        directory = output_dir / name
        if directory.is_dir() and any(directory.iterdir()):
            print(f"{directory} already exists. To download it again, delete it.")
            continue
        output_dir.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(
            prefix=".downloading-", dir=output_dir
        ) as temporary:  # so that a failure leaves no partial data set
            for url, md5 in ARCHIVES[name].items():
                _download_archive(url, md5, Path(temporary), name)
            Path(temporary, name).replace(directory)
        print(f"Wrote {directory}")


def _download_archive(url: str, md5: str | None, temporary: Path, name: str) -> None:
    from http.client import HTTPException
    from tarfile import TarError
    from zipfile import BadZipFile

    from torchvision.datasets.utils import download_and_extract_archive

    print(f"Downloading {url}")
    try:
        download_and_extract_archive(url, temporary, temporary / name, md5=md5, remove_finished=True)
    except (OSError, RuntimeError, EOFError, HTTPException, BadZipFile, TarError) as error:
        raise BitfoldError(
            f"Cannot download {url}: {str(error).rstrip('.')}. Try again, or fetch and unpack the archives yourself."
        ) from None
