"""Related images stay on one side of a split, and distinct ones stay apart."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from sklearn.datasets import load_digits

import keras_resnet as kr
from keras_resnet.config.data import SplitOptions
from keras_resnet.data import similarity
from keras_resnet.data.cache import with_signatures
from keras_resnet.data.copies import SIGNATURE, TrainingImages, signature_of
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.groups import frame_number, originals_of, sources_of
from keras_resnet.data.sources import open_data
from keras_resnet.data.splitting import split_for_training, with_groups
from tests.helpers import picture


def scene(seed, side=96):
    """Detail at several scales, as in a photo."""
    rng = np.random.default_rng(seed)
    layers = (Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)).resize((side, side), 3) for n in (3, 9, 24))
    return Image.fromarray(np.uint8(np.mean([np.asarray(layer) for layer in layers], 0)))


def pan(seed, frames=6):
    return [scene(seed, 140).crop((7 * n, 2 * n, 7 * n + 96, 2 * n + 96)) for n in range(frames)]


def versions(seed):
    plain = scene(seed)
    turned = ImageEnhance.Brightness(plain.rotate(12, Image.Resampling.BILINEAR)).enhance(1.2)
    return [plain, ImageOps.mirror(plain), turned, plain.rotate(90), plain.resize((96, 96), box=(5, 8, 87, 90))]


def grey_versions(seed):
    return [image.convert("L") for image in versions(seed)]


def fixed_camera(seed):
    noises = np.random.default_rng(seed).normal(0, 12, (25, 96, 96, 1))
    return [Image.fromarray(np.uint8((np.asarray(scene(seed)) + noise).clip(0, 255))) for noise in noises]


def split_of(rows):
    """Each row is an image, its class and its name, and may end in its group."""
    images, labels, names, groups = zip(*((*row, "")[:4] for row in rows), strict=True)
    signatures = np.array([signature_of(np.atleast_3d(image)) for image in images], SIGNATURE)
    whole = Split.whole(images, labels, names, map(str, signatures["digest"]), groups)
    return Split(**vars(whole) | {"store_signatures": signatures})


def prepared(inherited=None, options=None, **parts):
    options, splits = options or SplitOptions(), {part: split_of(rows) for part, rows in parts.items()}
    data = Dataset(
        "", ("a", "b"), splits, np.array([[96, 96]]), options=options, inherited=inherited or TrainingImages()
    )
    return split_for_training(data, 0, options)


def unnamed(make, seeds):
    """The names' first letters tell the tests the source, and no rule anything."""
    return [(image, s % 2, f"{chr(97 + s)}{'x' * n}.jpg") for s in seeds for n, image in enumerate(make(s))]


def groups_in(data):
    return {
        name: group for split in data.splits.values() for name, group in zip(split.names, split.groups, strict=True)
    }


@pytest.mark.parametrize("make", [pan, versions, grey_versions, fixed_camera])
def test_one_scenes_images_are_one_group_whatever_their_names(make):
    data = prepared(train=unnamed(make, range(10)))
    found = {(name[0], group) for name, group in groups_in(data).items()}
    assert len(found) == len({group for _, group in found} - {""}) == 10
    assert not {name[0] for name in data.splits["val"].names} & {name[0] for name in data.splits["train"].names}
    assert f"{10 * len(make(0))} related images stay together in 10 groups" in data.notes[0]


def test_shots_of_one_spot_are_grouped_by_their_colours():
    def shots(seed):
        blocks = np.random.default_rng(seed).integers(0, 256, (4, 3), np.uint8)[np.arange(64) % 4]
        piles = (np.random.default_rng([seed, n]).permutation(blocks).reshape(8, 8, 3) for n in range(3))
        return [Image.fromarray(pile).resize((96, 96), Image.Resampling.BILINEAR) for pile in piles]

    groups = groups_in(prepared(train=unnamed(shots, range(24))))
    found = {(name[0], group) for name, group in groups.items() if group}
    assert len(found) == len({group for _, group in found}) >= 16


@pytest.mark.parametrize("kind", ["digits", "blurs", "scenes", "one scene"])
def test_images_that_only_look_alike_stay_apart(kind):
    def marked(n):
        image = scene(0)
        image.paste("red", (n % 10 * 9, n // 10 * 9, n % 10 * 9 + 8, n // 10 * 9 + 8))
        return image

    digits = load_digits().images
    make = {
        "digits": lambda n: Image.fromarray(np.uint8(digits[n] * 15)).resize((96, 96), Image.Resampling.BILINEAR),
        "blurs": lambda n: picture(96, 96, n),
        "scenes": scene,
        "one scene": marked,
    }[kind]
    data = prepared(train=[(make(n), n % 2, f"IMG_{n:04}.jpg") for n in range(100)])
    assert set(groups_in(data).values()) == {""} and len(data.splits["val"]) == 16


@pytest.mark.parametrize(
    "pattern",
    [
        "video{s:02}_frame_{n:06}.jpg",
        "{word}-Frame{n}.png",
        "{word}_mp4-{n}_jpg.rf.{s}{n}0123456789abcdef.jpg",
        "clip_{s}_{n:04}.jpg",
        "{word}/frame_{n}.jpg",
        "IMG_{s}_jpg.rf.{n}0123456789abcdef.jpg",
        "{word}{change}.jpg",
        "00{s}E5_{n:05}.png",
    ],
)
def test_names_group_images_that_look_unrelated(pattern):
    words, changes = [f"walk{chr(97 + s)}" for s in range(12)], ["", "_flip_h", "-rot90_aug_2"]
    source = {pattern.format(s=s, n=n, word=words[s], change=changes[n]): s for s in range(12) for n in range(3)}
    groups = groups_in(prepared(train=[(scene(row), s % 2, name) for row, (name, s) in enumerate(source.items())]))
    assert len({(source[name], group) for name, group in groups.items()}) == len(set(groups.values()) - {""}) == 12


@pytest.mark.parametrize(
    "pattern",
    ["{c}/{c}_{n:03}.jpg", "{c}/{n}.jpg", "{c}/frame_{n}.jpg", "{c}/{c}_rot_{n}.jpg", "{c}/200{y}_{c}{n}.jpg"],
)
def test_names_that_only_count_a_classs_images_make_no_group(pattern):
    rows = [(scene(n), n % 2, pattern.format(c=("cat", "dog")[n % 2], n=n // 2, y=n % 3)) for n in range(40)]
    assert set(groups_in(prepared(train=rows)).values()) == {""}


def test_a_few_years_or_cameras_are_no_sources():
    assert set(sources_of([f"{2007 + n % 5}_{n:06}.jpg" for n in range(500)])) == {""}


def test_a_class_that_is_one_clip_is_held_out_in_stretches():
    rows = [(image, s, f"{s}/frame_{n}.jpg") for s in range(2) for n, image in enumerate(fixed_camera(s)[:21])]
    data = prepared(train=rows)
    held_out = sorted(frame_number(name)[0] for name in data.splits["val"].names if name[0] == "0")
    assert np.diff(held_out).tolist() == [1, 1] and "show one scene" in data.notes[1]


def test_group_column_none_leaves_only_copies_together():
    assert set(
        groups_in(prepared(options=SplitOptions(group_column="none"), train=unnamed(pan, range(6)))).values()
    ) == {""}


def test_own_splits_stay_whole_and_training_gives_up_what_overlaps_them():
    val = [(ImageOps.flip(scene(0)), 0, "v0.jpg"), (scene(20), 1, "v1.jpg")]
    data = prepared(train=unnamed(versions, range(8)), val=val, test=[(scene(20).rotate(90), 1, "t.jpg")])
    assert data.record().counts == {"train": 35, "val": 2, "test": 1}
    assert data.left_out == {f"a{'x' * n}.jpg": "in one group with v0.jpg (val)" for n in range(5)}


def test_where_all_training_images_overlap_validation_another_one_is_held_out():
    val = [(scene(s).rotate(180), s % 2, f"v{s}.jpg") for s in range(8)]
    data = prepared(train=unnamed(versions, range(8)), val=val)
    assert (data.record().counts, data.copies) == ({"train": 30, "val": 10}, ())
    assert data.left_out.keys() == {name for *_, name in val}
    assert not set(data.splits["train"].groups) & set(data.splits["val"].groups)


def test_other_versions_of_what_an_earlier_run_trained_on_are_not_validated_on():
    earlier = TrainingImages(split_of([(ImageOps.mirror(scene(s)), 0, str(s)) for s in range(36)]).signatures)
    data = prepared(earlier, train=[(scene(s), s % 2, f"{s}.jpg") for s in range(40)])
    assert set(data.splits["val"].names) == {"36.jpg", "37.jpg", "38.jpg", "39.jpg"}


def test_patients_who_share_a_picture_are_one_group_and_both_are_remembered():
    rows = [(scene(n), n % 2, f"{n}.jpg", f"p{n // 2}") for n in range(20)] + [(scene(0).rotate(90), 0, "x.jpg", "p1")]
    groups = groups_in(prepared(train=rows))
    assert groups["0.jpg"] == groups["3.jpg"] != groups["4.jpg"] == "p2"
    assert TrainingImages(groups=frozenset([groups["0.jpg"]])).groups == {"p0", "p1"}


def test_the_names_of_found_groups_differ_between_data_sets():
    def names(offset):
        rows = [(scene(offset + n), n // 2 % 2, f"video{n // 2}_frame{n}.jpg") for n in range(12)]
        return set(groups_in(prepared(train=rows)).values())

    assert len(names(0) | names(50)) == 12


def test_mirrored_and_turned_small_arrays_are_grouped_and_digits_are_not():
    digits = load_digits()
    images = np.uint8(digits.images[..., None] * 15)
    data = open_data(
        (np.concatenate([images, images[:50, :, ::-1], np.rot90(images[:50], 1, (1, 2))]), np.arange(1897) % 2)
    )
    groups = with_groups(data.with_splits(train=with_signatures(data.splits["train"]))).splits["train"].groups
    assert (groups[:50] == groups[1797:].reshape(2, 50)).all() and len(set(groups)) == 51 and not any(groups[50:1797])


def test_neighbours_are_found_without_comparing_all_pairs(monkeypatch):
    monkeypatch.setattr(similarity, "LEAF", 64)
    points = np.random.default_rng(0).normal(size=(1000, 30)).astype(np.float32)
    nearest = similarity.neighbours(np.concatenate([points, points + 0.05]), 3)[1]
    assert (nearest[:1000, 0] == np.arange(1000, 2000)).mean() > 0.99


def test_a_users_own_fit_gets_whole_clips_from_files(tmp_path):
    for image, label, name in unnamed(pan, range(12)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        image.save(tmp_path / str(label) / name)
    files = kr.dataset(tmp_path, size=32).files
    train, val = ({name.split("/")[-1][0] for name in files[part]} for part in ("train", "val"))
    assert (len(train), len(val)) == (10, 2)


def test_a_stray_overlap_with_the_test_split_costs_no_training_image():
    test = [(scene(s).rotate(90), s % 2, f"t{s}.jpg") for s in range(19, 59)]
    assert not prepared(train=[(scene(s), s % 2, f"{s}.jpg") for s in range(20)], test=test).left_out


def test_a_word_that_counts_a_kind_of_photo_names_no_original():
    names = [f"{fruit}_rot_{n}.jpg" for fruit in ("apple", "pear") for n in range(30)] + [
        "x" + "_rot11111111" * 9 + "z.jpg"
    ]
    assert set(originals_of(names, [0] * len(names))) == {""}
