import keras
import numpy as np
import pytest

from keras_resnet.config.recipe import resolve_recipe
from keras_resnet.config.settings import TrainSettings
from keras_resnet.training.optimizers import ConvMuon, Schedule, make_optimizer


def recipe(name, **settings):
    chosen = TrainSettings.of(settings)
    return resolve_recipe(name, chosen, chosen.architecture(), images=50_000, side=32, flip=True)


def test_the_papers_decay_goes_through_momentum():
    optimizer, weight = make_optimizer(recipe("paper", depth=20)), keras.Variable([100.0])
    expected, velocity = 100.0, 0.0
    for _ in range(30):
        optimizer.apply([keras.ops.convert_to_tensor([0.01])], [weight])
        velocity = 0.9 * velocity - 0.1 * (0.01 + 1e-4 * expected)
        expected += velocity
    assert float(weight[0]) == pytest.approx(expected, abs=1e-3)


def test_the_schedules():
    paper, fast = Schedule(recipe("paper", depth=110)), recipe("fast", depth=20, epochs=2)
    rates = [float(paper(step)) for step in (0, 399, 400, 31_999, 32_000, 48_000)]
    assert rates == pytest.approx([0.01, 0.01, 0.1, 0.1, 0.01, 0.001], rel=1e-4)
    shares = [float(Schedule(fast)(step)) / fast.learning_rate for step in (0, fast.warmup_steps, fast.steps)]
    assert shares == pytest.approx([0, 1, 0], abs=0.01)


@pytest.mark.parametrize("shape", [(3, 3, 8, 6), (1, 1, 4, 16)])
def test_muon_steps_about_equally_far_in_every_direction_of_the_gradient(shape):
    gradient = np.random.default_rng(0).normal(size=shape) * np.linspace(1, 8, shape[-1])
    kernel = keras.Variable(np.zeros(shape, "float32"))
    ConvMuon(0, learning_rate=1.0).apply([keras.ops.convert_to_tensor(gradient, "float32")], [kernel])
    left, _, right = np.linalg.svd(gradient.reshape(-1, shape[-1]), full_matrices=False)
    step = left.T @ -kernel.numpy().reshape(-1, shape[-1]) @ right.T
    np.testing.assert_allclose(step, np.diag(np.diag(step)), atol=1e-3)
    assert 0 < np.diag(step).max() < 2 * np.diag(step).min()
