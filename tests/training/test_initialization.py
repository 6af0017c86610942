import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from keras_resnet.config.settings import TrainSettings
from keras_resnet.data.sources import open_data
from keras_resnet.training.initialization import decorrelating, initialise_from_data
from keras_resnet.training.plan import make_job, starting_weights
from tests.helpers import picture, stripes


def test_the_first_filters_are_uncorrelated_pairs_and_spare_ones_stay():
    images = np.stack([np.asarray(picture(12, 12, seed))[..., :1] for seed in range(20)]) / 64 - 2
    random = np.random.default_rng(0).normal(size=(3, 3, 1, 24))
    kernel = decorrelating(random, images).reshape(9, 24)
    responses = sliding_window_view(images[..., 0], (3, 3), (1, 2)).reshape(-1, 9) @ kernel[:, :9]
    products = responses.T @ responses
    np.testing.assert_allclose(products, np.diag(np.diag(products)), atol=1e-6)
    assert (np.diff(np.diag(products)) < 0).all()
    np.testing.assert_array_equal(kernel[:, 9:18], -kernel[:, :9])
    np.testing.assert_array_equal(kernel[:, 18:], random.reshape(9, 24)[:, 18:])


@pytest.mark.parametrize(
    ("settings", "gain"), [({}, 0.3), ({"shortcut": "none"}, 1), ({"zero_init": True, "stem": "deep"}, 0)]
)
def test_only_residual_branches_start_small(settings, gain):
    data, chosen = open_data(stripes()), TrainSettings.of({"depth": 8, **settings})
    job = make_job(starting_weights(chosen, data), data, chosen)
    model = job.build()
    initialise_from_data(model, job.plan.model, data.splits["train"])
    np.testing.assert_allclose(model.get_layer("stage2_block1_bn2").gamma, gain)
    np.testing.assert_allclose(model.get_layer("stage2_block1_bn1").gamma, 1)
