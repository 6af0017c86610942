from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits, load_sample_images

from keras_resnet import UserError
from keras_resnet.config.data import SplitOptions
from keras_resnet.data.copies import SIGNATURE, TrainingImages, picture_ids, read_with_signature
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.sources import open_data
from keras_resnet.data.splitting import split_for_training, usual_val_fraction
from keras_resnet.data.statistics import may_mirror
from tests.helpers import first_labels, picture, saved

RNG = np.random.default_rng(0)
SCENES = [Image.fromarray(image) for image in load_sample_images().images]
PHOTOS = [
    SCENES[n % 2].crop((left, top, left + 240, top + 180))
    for n, (left, top) in enumerate(RNG.integers(60, 240, (40, 2)).tolist())
]


def signatures(contents):
    found = np.zeros(len(contents), SIGNATURE)
    found["digest"] = contents
    return found


def made_up(inherited=(), **parts):
    """Each image is a label, a number for its content, and a group."""
    splits = {}
    for part, rows in parts.items():
        labels, contents, groups = zip(*rows, strict=True)
        split = Split.whole(labels, labels, (f"{part}{n}" for n in range(len(rows))), map(str, contents), groups)
        splits[part] = replace(split, store_signatures=signatures(contents))
    return Dataset(
        "made up", tuple("abcd"), splits, np.array([[8, 8]]), inherited=TrainingImages(signatures(inherited))
    )


def distinct(*counts):
    return [(label, 10**6 * label + n, "") for label, count in enumerate(counts) for n in range(count)]


IMAGES = st.lists(
    st.tuples(st.integers(0, 2), st.integers(0, 150), st.sampled_from([""] * 20 + list("pqrstuvwxyz"))),
    min_size=12,
    max_size=90,
)


@given(IMAGES, st.lists(st.integers(0, 150), max_size=30), st.integers(0, 9), st.sampled_from([None, 0.3, 0.6]))
def test_no_group_copy_or_ancestors_image_is_on_both_sides_of_a_drawn_split(images, inherited, seed, fraction):
    try:
        splits = split_for_training(made_up(inherited, train=images), seed, SplitOptions(val_fraction=fraction)).splits
    except UserError as error:
        assert "held out" in str(error) or "one class" in str(error)
        splits = {}
    assume("val" in splits)
    train, val = splits["train"], splits["val"]
    assert len(train) + len(val) == len(images) and set(first_labels(train)) == {label for label, _, _ in images}
    assert not set(val.digests) & {*train.digests, *map(str, inherited)}
    assert set(val.groups) & set(train.groups) <= {""}


def drawn(images, seed=0, **options):
    return split_for_training(made_up(train=images), seed, SplitOptions(**options)).splits["val"]


def test_a_split_is_stratified_and_follows_the_seed():
    first, second = (drawn(distinct(100, 50, 10), seed, val_fraction=0.2) for seed in (0, 1))
    assert np.bincount(first_labels(first)).tolist() == [20, 10, 2]
    assert len(set(first.names) & set(second.names)) < 16


@pytest.mark.parametrize("count", [200, 950])
def test_a_split_stays_nearly_the_same_as_images_are_added(count):
    before, after = (set(drawn(distinct(n, n)[::-1]).digests) for n in (count, count * 11 // 10))
    assert len(before & after) > 0.85 * len(before)


@pytest.mark.parametrize(
    ("images", "classes", "ranks", "held_out"),
    [
        (400, 5, False, 60),
        (2500, 5, False, 300),
        (50_000, 10, False, 2000),
        (50_000, 10, True, 5000),
        (10**6, 1000, False, 20_000),
    ],
)
def test_a_large_set_gives_up_no_more_than_validation_needs(images, classes, ranks, held_out):
    assert round(usual_val_fraction(images, classes, ranks) * images) == held_out


def test_given_splits_lose_their_leaks_and_the_test_split_stays_whole():
    train = [*distinct(5, 5), (0, 77, "p"), (1, 0, "")]
    data = made_up([51, 60], train=train, val=[(0, 1, ""), (0, 50, "p"), (1, 51, "")], test=[(0, 2, ""), (1, 60, "")])
    data = split_for_training(data, 0, SplitOptions())
    assert data.left_out == {
        "val2": "an earlier run trained on it",
        "train1": "a copy of val0 (val)",
        "train2": "a copy of test0 (test)",
        "train10": "in one group with val1 (val)",
    }
    assert (len(data.splits["test"]), data.copies) == (2, ("test1 (test) was trained on by an earlier run",))
    assert data.conflicts == ("train0 and train11 are the same image under two classes, 'a' and 'b'",)


def test_a_class_that_is_all_copies_keeps_its_training_images_and_loses_its_scored_ones():
    opened = made_up(train=distinct(2, 4), test=[*distinct(2, 1), (1, 77, "")])
    data = split_for_training(opened, 0, SplitOptions(val_fraction=0))
    assert (data.record().counts, data.copies) == ({"train": 5, "test": 2}, ())
    assert data.left_out == {
        "test0": "a copy of train0 (train)",
        "test1": "a copy of train1 (train)",
        "train2": "a copy of test2 (test)",
    }
    resumed = opened.with_recorded_split({"train": data.splits["train"].names.tolist()}, data.left_out)
    assert resumed.record().fingerprint == data.record().fingerprint


def test_a_validation_split_that_repeats_most_of_training_is_replaced():
    data = split_for_training(made_up(train=distinct(20, 20), val=distinct(15, 15)), 0, SplitOptions())
    assert (data.record().counts, len(data.left_out)) == ({"train": 34, "val": 6}, 30)
    assert not set(data.splits["train"].digests) & set(data.splits["val"].digests)


def test_a_group_column_that_only_repeats_the_classes_names_its_flag():
    with pytest.raises(UserError, match="--group-column none"):
        drawn([(label, content, f"g{label}") for label, content, _ in distinct(9, 9)])


@pytest.mark.parametrize(("title", "option"), [("Patient ID", None), ("subject", None), ("farm", "farm")])
def test_a_lists_groups_are_read(tmp_path, title, option):
    for number in range(4):
        picture(seed=number).save(tmp_path / f"{number}.png")
    (tmp_path / "a.csv").write_text(f"path,label,{title}\n0.png,a,x\n1.png,b,x\n2.png,a,y\n3.png,b,\n")
    for column, groups in (option, ["x", "x", "y", ""]), ("none", [""] * 4):
        assert (
            open_data(tmp_path / "a.csv", SplitOptions(group_column=column)).splits["train"].groups.tolist() == groups
        )


def ids(files):
    return picture_ids(np.array([read_with_signature(file)[1] for file in files], SIGNATURE))


@pytest.mark.parametrize(
    "change",
    [
        lambda image: saved(image, "JPEG", quality=40),
        lambda image: saved(image, "WEBP"),
        lambda image: saved(image.convert("L"), "BMP"),
        lambda image: saved(image.resize((100, 75)), "JPEG"),
        lambda image: saved(image.resize((448, 448)), "PNG"),
    ],
    ids=["re-saved", "converted", "made grey", "shrunk", "stretched"],
)
def test_a_changed_copy_is_found_and_other_crops_of_the_scene_are_not(change):
    found = ids([*(saved(photo, "JPEG", quality=95) for photo in PHOTOS), *map(change, PHOTOS)])
    assert len(set(found[:40])) == 40 and (found[:40] == found[40:]).all()


def marked(number):
    image = PHOTOS[0].copy()
    ImageDraw.Draw(image).circle((20 + 23 * (number % 9), 20 + 30 * (number // 9)), 4, "red")
    return image


def noise_beside_a_square(_):
    pixels = RNG.integers(90, 160, (100, 500, 3), np.uint8)
    pixels[20:80, :60] = 255
    return Image.fromarray(pixels)


@pytest.mark.parametrize("count", [6, 40])
@pytest.mark.parametrize("make", [marked, noise_beside_a_square])
def test_images_that_only_look_alike_stay_distinct(make, count):
    assert len(set(ids(saved(make(number), "JPEG") for number in range(count)))) == count


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_digits_stay_distinct(kind):
    digits = [Image.fromarray(np.uint8(image * 15)) for image in load_digits().images]
    assert len(set(ids(saved(image, kind) for image in digits))) == len(digits)


@pytest.mark.parametrize("side", [32, 96])
def test_unnamed_colour_digits_are_not_mirrored(side):
    digits = load_digits()
    ink, (front, back) = digits.images[:300, ..., None] / 16, RNG.integers(0, 256, (2, 300, 1, 1, 3))
    images = np.uint8(ink * front + (1 - ink) * back).repeat(side // 8, 1).repeat(side // 8, 2)
    data = open_data((images, digits.target[:300]))
    assert not may_mirror(data.splits["train"], large=data.is_large)


@pytest.mark.parametrize("side", [32, 96])
def test_photos_are_mirrored_whatever_their_classes_are_called(side):
    images = np.stack([picture(side, side, seed) for seed in range(60)])
    data = open_data((images, np.array(["猫", "犬"] * 30)))
    assert may_mirror(data.splits["train"], large=data.is_large)
