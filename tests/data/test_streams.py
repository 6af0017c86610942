import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_resnet as kr
from keras_resnet.data.sources import open_data
from tests.helpers import COLOURS, TINY, stripes

X, Y = stripes(40)
PAIRS = tf.data.Dataset.from_tensor_slices((X, Y))


class Tens(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[index * 10 :][:10].astype(np.float32), np.eye(2)[Y[index * 10 :][:10]]


def content(split):
    return sorted((split.image(index).tobytes(), split.labels[index]) for index in range(len(split)))


@pytest.mark.parametrize("stream", [PAIRS, PAIRS.shuffle(40).batch(7), PAIRS.filter(lambda x, y: True), Tens()])
def test_a_stream_gives_the_arrays_images_in_one_order(stream):
    data = open_data(stream)
    gc.collect()
    assert content(data.splits["train"]) == content(open_data((X, Y)).splits["train"])
    assert data.splits["train"].digests.tolist() == open_data(PAIRS.batch(40)).splits["train"].digests.tolist()


def test_keras_own_reader_brings_its_class_names_and_splits(photos):
    both = keras.utils.image_dataset_from_directory(
        photos / "Train", image_size=(72, 72), validation_split=0.25, subset="both", seed=0
    )
    data = open_data(both)
    assert set(data.class_names) == set(COLOURS) and data.photos
    assert {part: len(split) for part, split in data.splits.items()} == {"train": 27, "val": 9}


def test_images_of_several_sizes_with_text_labels():
    stream = PAIRS.enumerate().map(lambda n, pair: (pair[0][: 5 + n % 3], tf.gather(["über", "b"], pair[1])))
    data = kr.dataset(stream, size=8)
    assert data.class_names == ["b", "über"] and data.val[0][0].shape[1:] == (8, 8, 1)


def test_a_shuffled_stream_trains_and_is_known_again(tmp_path, capsys):
    stream = PAIRS.shuffle(40).batch(8)
    run = kr.train(stream, tmp_path, epochs=1, **TINY)
    assert kr.train(stream, tmp_path, epochs=1, **TINY) == run and "already finished" in capsys.readouterr().err
    assert kr.evaluate(run, stream)["top1"] == kr.evaluate(run, (X, Y))["top1"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PAIRS.repeat(), "never ends"),
        (PAIRS.take(0), "is empty"),
        (PAIRS.map(lambda x, y: (x / 255, y)), "Multiply it by 255"),
        (PAIRS.map(lambda x, y: (x / 255 - 0.5, y)), "raw pixels"),
        (PAIRS.map(lambda x, y: x), "pairs"),
        ({"train": PAIRS, "other": PAIRS}, "train, val and test"),
        (X, "is not DATA"),
    ],
)
def test_refusals(data, message):
    with pytest.raises(kr.UserError, match=message):
        open_data(data)


def test_a_dark_first_image_is_no_scaled_data_set():
    assert len(open_data(tf.data.Dataset.from_tensors((X[0] % 2, Y[0])).concatenate(PAIRS)).splits["train"]) == 41
