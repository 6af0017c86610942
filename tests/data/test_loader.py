import numpy as np
import pytest

import keras_resnet as kr
from keras_resnet.config.settings import TrainSettings
from keras_resnet.data.loader import Loader
from keras_resnet.data.sources import open_data
from keras_resnet.training import checkpoint, steps
from keras_resnet.training.plan import make_job, starting_weights
from tests.helpers import TINY, picture, stripes, weights_of


def batches(images, labels, host=0, hosts=1, **settings):
    data, chosen = open_data((images, labels)), TrainSettings.of(settings)
    job = make_job(starting_weights(chosen, data), data, chosen)
    return Loader(data.splits["train"], job.task.targets, job.plan, host, hosts)


def copies(count, side):
    return np.repeat(np.asarray(picture(side, side))[None], count, 0), np.arange(count) % 2


def test_the_papers_crops_are_drawn_per_image_and_padded_with_the_mean():
    images, labels = copies(128, 32)
    source = batches(images, labels, recipe="paper")
    padded = np.pad(images[0] - np.float32(source.plan.model.normalisation.mean), [(4, 4), (4, 4), (0, 0)])
    windows = np.stack([padded[top : top + 32, left : left + 32] for top in range(9) for left in range(9)])
    possible = np.concatenate([windows, windows[:, :, ::-1]]) + source.plan.model.normalisation.mean
    gaps = np.stack([np.abs(possible - image).max((1, 2, 3)) for image in source.at(0)[0]])
    assert gaps.min(1).max() < 1e-3
    assert len(set(gaps.argmin(1))) > 70 and 40 < (gaps.argmin(1) >= 81).sum() < 88


def test_an_epoch_shows_each_image_once_in_an_order_of_its_own():
    images = np.arange(2, 42, dtype=np.uint8)[:, None, None, None] * np.ones((1, 8, 8, 1), np.uint8)
    source = batches(images, np.arange(40) % 2, batch_size=8)
    first, second = (
        [x for step in steps for x in source.at(step)[0][:, 0, 0, 0]] for steps in (range(5), range(5, 10))
    )
    assert sorted(first) == sorted(second) == list(range(2, 42)) and first != second


@pytest.mark.parametrize("settings", [{}, {"recipe": "paper"}, {"size": 32}])
def test_hosts_share_out_exactly_the_batch_of_one(settings):
    whole = batches(*copies(8, 80), **settings).at(3)[0]
    halves = [batches(*copies(8, 80), host, 2, **settings).at(3)[0] for host in (0, 1)]
    np.testing.assert_array_equal(np.concatenate(halves), whole)
    assert len({image.tobytes() for image in whole}) > 2


@pytest.mark.parametrize("setting", ["mixup", "cutmix"])
def test_mixed_labels_follow_the_mixed_pixels(setting):
    labels = np.arange(32) % 2
    images = (labels[:, None, None, None] * np.full((1, 32, 32, 3), 200)).astype(np.uint8)
    x, y, _ = batches(images, labels, **{setting: 1}).at(1)
    np.testing.assert_allclose(x.mean((1, 2, 3)) / 200, y[:, 1], atol=0.07)
    assert ((y > 0.05) & (y < 0.95)).any()
    np.testing.assert_array_equal(batches(images, labels, **{setting: 1}).at(1)[0], x)


def test_randaugment_changes_pixels_the_same_way_on_a_resume():
    plain, first, again = (batches(*copies(4, 16), randaugment=strength).at(2)[0] for strength in (0, 0.5, 0.5))
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - plain).mean() > 1 and 0 <= first.min() <= first.max() <= 255


def test_balancing_gives_each_class_the_same_total_weight():
    _, y, weights = batches(copies(40, 8)[0], (np.arange(40) < 4) * 1, balance_classes=True).at(0)
    np.testing.assert_allclose(weights @ y, [20, 20], rtol=1e-5)


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_images_kept_on_the_device_give_the_same_views(recipe):
    images = np.random.default_rng(0).integers(0, 256, (24, 20, 16, 3), np.uint8)
    source = batches(images, np.arange(24) % 2, recipe=recipe, batch_size=8, epochs=50)
    indices = steps.CropIndices.of(source)
    for step in 0, 4:
        np.testing.assert_array_equal(steps.ResidentImages(indices)(indices.at(step)[0]), source.at(step)[0])
    assert steps.fits_on_device(source) and not steps.fits_on_device(batches(images, np.arange(24) % 2, mixup=1))


def test_a_run_begun_with_images_on_the_device_ends_the_same_without(tmp_path, monkeypatch):
    settings = {**TINY, "epochs": 2, "batch_size": 16, "precision": "float32"}
    save = checkpoint.save

    def save_and_stop(path, trainer, progress):
        assert trainer.input.dtype == "int32"
        save(path, trainer, progress)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(steps, "residence_pays", lambda runtime: True)
        patch.setattr(checkpoint, "save", save_and_stop)
        kr.train(stripes(), tmp_path / "moved", **settings)
    for name in "moved", "unbroken":
        kr.train(stripes(), tmp_path / name, **settings)
    np.testing.assert_allclose(weights_of(tmp_path / "moved"), weights_of(tmp_path / "unbroken"), atol=1e-5)


def coordinates(count, height, width):
    """Red is each pixel's row, green its column and blue the image's class, so that a view shows where it came from."""
    labels = np.arange(count) % 2
    images = np.empty((count, height, width, 3), np.uint8)
    images[..., 0], images[..., 1], images[..., 2] = (
        np.arange(height)[:, None],
        np.arange(width),
        50 + 150 * labels[:, None, None],
    )
    return images, labels


def boxes(views):
    """Each view's height and signed width in the original's pixels. Constant colour noise cancels out."""
    views, inner = views.astype(float), views.shape[1] / (views.shape[1] - 9)
    return (views[:, -5, 9, 0] - views[:, 4, 9, 0]) * inner, (views[:, 9, -5, 1] - views[:, 9, 4, 1]) * inner


def test_the_papers_imagenet_views():
    images, labels = coordinates(200, 180, 240)
    source = batches(images, labels, recipe="paper", size=70, resize="crop")
    views, targets, _ = source.at(0)
    heights, widths = boxes(views)
    # The shorter side is drawn from 256 to 480 for a square crop of 224.
    sides = 180 * 224 / heights
    assert 250 < sides.min() < 270 and 465 < sides.max() < 495 and abs(sides.mean() - 368) < 15
    np.testing.assert_allclose(np.abs(widths), heights, atol=3)
    assert 70 < (widths < 0).sum() < 130 and np.ptp(views[:, 0, 0, 0]) > 70
    noise = views[..., 2] - 50.0 - 150 * targets[:, 1, None, None]
    assert views.dtype == np.uint8 and np.ptp(noise, (1, 2)).max() < 1e-3 and 2 < noise.std() < 6


def test_resized_crops_keep_their_labels_and_show_both_sides_in_two_epochs():
    source = batches(*coordinates(200, 160, 160), size=70, batch_size=200)
    (first, targets, _), (second, _, _) = source.at(0), source.at(1)
    heights, widths = boxes(first)
    areas, aspects = heights * np.abs(widths) / 160**2, np.abs(widths) / heights
    assert (
        0.33 < areas.min() < 0.4
        and 0.9 < areas.max() < 1.03
        and 0.72 < aspects.min() < 0.8 < 1.25 < aspects.max() < 1.38
    )
    np.testing.assert_array_equal(first[:, 0, 0, 2], 50 + 150 * targets[:, 1])
    assert (widths < 0).sum() + (boxes(second)[1] < 0).sum() == 200 and 70 < (widths < 0).sum() < 130
