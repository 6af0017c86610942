"""A new kind of target is one class: nothing else in `data` needs to know it."""

from dataclasses import dataclass

import numpy as np

from keras_resnet.config.data import DataOptions, SplitOptions
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.cache import decode_once
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.loader import Loader
from keras_resnet.data.readers.reading import Entry, Evidence, Reading, label_dataset
from keras_resnet.data.splitting import split_for_training
from keras_resnet.data.statistics import may_mirror
from keras_resnet.data.targets import Boxes, Labels, Target, only
from tests.data.test_loader import batches, copies
from tests.helpers import picture


@dataclass(frozen=True)
class Angle(Target):
    survives_mirror, survives_crop, plural, present = False, False, "angles", (0,)
    degrees: float

    def renumbered(self, position):
        return self

    @classmethod
    def strata(cls, targets):
        return [int(each.degrees > 0) for each in targets]

    def agrees_with(self, other):
        return self == other

    def describe(self, class_names):
        return f"{self.degrees:g}"


def test_another_kind_of_target_is_read_split_cached_and_batched(tmp_path):
    entries = [Entry(tmp_path / f"{n}.png", target=Angle(n - 9)) for n in range(41)]
    for n, entry in enumerate(entries):
        picture(80, 90, seed=n % 40).save(entry.path)
    reading = Reading("angles", Evidence.LIST, tmp_path, entries, declared=["tilt"], task="regress")
    data, how = label_dataset(reading, tmp_path, DataOptions()), Preprocessing(height=70, width=70)
    assert (data.task, data.class_names, len(data.manifest())) == ("regress", ("tilt",), 41)
    assert data.needs_whole_pictures(70, 70) and not may_mirror(data.splits["train"], large=True)

    data = split_for_training(decode_once(data, how, tmp_path / "cache"), 0, SplitOptions(val_fraction=0.2))
    assert np.bincount(Angle.strata(data.splits["val"].labels)).tolist() == [2, 6]
    assert data.conflicts == ("0.png and 40.png are the same image under two angles, '-9' and '31'",)

    train, plan = data.splits["train"], batches(*copies(8, 80), size=70, resize="stretch", flip=False).plan
    assert plan.recipe.crop == "resized"
    views, degrees, _ = Loader(train, lambda targets: np.array([each.degrees for each in targets]), plan).at(0)
    whole = {target.degrees: train.image(row) for row, target in enumerate(train.labels)}
    np.testing.assert_array_equal(views, [whole[each] for each in degrees])


def test_fingerprints_are_those_that_stored_runs_hold():
    found = []
    for targets in [0, 1], [(), (0, 1)], [Labels([0], [1]), 1], [Boxes.from_pixels([1, 2, 3, 4], [1], (8, 8))] * 2:
        data = Dataset("", ("a", "b"), {"train": Split.whole([0, 0], targets, "xy", "pq")}, np.array([[8, 8]]))
        found.append((data.record().fingerprint[:12], data.manifest()["x"]))
    assert found == [
        ("6b7e2b5e20e8", "9459dd524be5"),
        ("2490fb8608a3", "10a775852cac"),
        ("edd8c40664d4", "12357cc095c1"),
        ("e9640091a884", "009c4afa5442"),
    ]


def test_boxes_of_other_classes_are_dropped_with_their_marks():
    boxes = Boxes.from_pixels([[0, 0, 1, 1], [2, 2, 4, 4]], [2, 0], (8, 8), marks=np.array([0, 1]))
    (kept,) = only(np.array([boxes]), {0})
    assert (boxes.present, repr(kept)) == ((0, 2), "Boxes([[2.0, 2.0, 4.0, 4.0]], [0], [1])")
