from keras_resnet.data.sources import open_data
from tests.helpers import ROOT, finish, start


def test_the_demos_digits_are_written_under_their_class_names(tmp_path):
    finish(start(ROOT / "examples/write_digits.py", tmp_path, module=None))
    digits = open_data("digits")
    assert sorted(folder.name for folder in tmp_path.iterdir()) == list(digits.class_names)
    assert len(list(tmp_path.glob("*/*.png"))) == len(digits.splits["test"])
