import numpy as np
import pytest
import tensorflow_datasets as tfds

import keras_resnet as kr
from keras_resnet.config.settings import TrainSettings
from keras_resnet.data.sources import open_data
from keras_resnet.training.dataset import prepare_data
from keras_resnet.training.plan import make_job, starting_weights
from tests.helpers import TINY, picture, stripes


class LocalStripes(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    shape = (8, 8, 1)

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=self.shape),
            "label": tfds.features.ClassLabel(names=["up", "flat"]),
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(0), "test": self._generate_examples(1)}

    def _generate_examples(self, seed):
        for key, (image, label) in enumerate(zip(*stripes(40, seed), strict=True)):
            yield key, {"image": image if self.shape[0] else np.asarray(picture(20 + key, 30, seed)), "label": label}


class LocalPhotos(LocalStripes):
    shape = (None, None, 3)


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)


def test_training_on_a_builder_is_planned_the_same_whatever_its_size(tmp_path, monkeypatch):
    options = {"epochs": 8, "batch_size": 8, **TINY}
    settings, in_memory = TrainSettings.of(options), open_data("tfds:local_stripes")
    weights = starting_weights(settings, in_memory)
    plan = make_job(weights, prepare_data(in_memory, weights, settings, tmp_path), settings).plan
    monkeypatch.setattr("keras_resnet.data.readers.streams.MAX_BYTES_IN_MEMORY", 0)
    run = kr.train("tfds:local_stripes", tmp_path / "run", **options)
    assert (run.class_names, run.metrics["test"]["count"], run.metrics["test_top1"]) == (("up", "flat"), 40, 1)
    on_disk = run.record.settings
    assert (on_disk.recipe, on_disk.architecture, on_disk.preprocessing) == (
        plan.recipe,
        plan.architecture,
        plan.preprocessing,
    )
    assert in_memory.splits["train"].array_of((8, 8, 1)) is not None and in_memory.class_names == run.class_names


def test_images_of_many_sizes_are_read_one_by_one():
    data = open_data("tfds:local_photos")
    assert data.photos
    np.testing.assert_array_equal(data.splits["test"].image(7), picture(27, 30, 1))
