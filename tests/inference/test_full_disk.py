import errno
from contextlib import contextmanager
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import keras_resnet as kr
from keras_resnet.inference import predictions
from keras_resnet.inference.pictures import PictureFolder
from keras_resnet.reports.page import save_figure
from tests.helpers import picture

resource = pytest.importorskip("resource")


@contextmanager
def room_for(size):
    """As on a full disk, the write that passes the limit is cut short without an error, and only the next fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("kind", ["picture", "embeddings", "csv", "figure"])
def test_a_file_that_lacks_its_last_bytes_is_an_error_and_is_not_left(photo_run, photos, tmp_path, kind, capsys):
    model, files = kr.load(photo_run), sorted(photos.glob("test/*/*"))[:1]
    write = {
        "picture": lambda out: PictureFolder(out, "drawing").save(picture(), files[0]),
        "embeddings": lambda out: predictions.write_embeddings(
            out / "a.npz", files, model.stream(Path, files, "features")
        ),
        "csv": lambda out: predictions.write_predictions(out / "a.csv", list(model.results(files, 1))),
        "figure": lambda out: save_figure(Figure(), out / "a.png"),
    }[kind]
    write(tmp_path / "whole")
    (whole,) = (tmp_path / "whole").iterdir()
    with pytest.raises(OSError) as caught, room_for(whole.stat().st_size - 10):
        write(tmp_path / "cut")
    assert caught.value.errno == errno.EFBIG and not list((tmp_path / "cut").iterdir())
