"""The job files in tuning/ make the jobs that their names say."""

import numpy as np
import pytest
import yaml

from keras_resnet.config.search import SearchSettings
from keras_resnet.config.settings import TrainSettings
from keras_resnet.data.sources import open_data
from keras_resnet.models.backbone import total
from keras_resnet.search.space import make_space
from keras_resnet.training.plan import make_job, starting_weights
from tests.helpers import ROOT

JOBS = ROOT / "tuning"


@pytest.fixture(scope="module")
def like_cifar():
    return open_data((np.random.default_rng(0).integers(0, 256, (200, 32, 32, 3), np.uint8), np.arange(200) % 10))


def test_the_papers_job(like_cifar):
    settings = TrainSettings.gather(JOBS / "cifar10-paper.job.yaml", {})
    job = make_job(starting_weights(settings, like_cifar), like_cifar, settings)
    assert (total(job.build()).parameters, job.plan.recipe.steps, settings.val_fraction) == (269_722, 64_000, 0)


def test_the_depth_and_shortcut_search(like_cifar):
    space = make_space(SearchSettings.gather(JOBS / "cifar10-depth-shortcut.job.yaml", {}), like_cifar)
    built = [space.job(point).plan.architecture for point in space.points]
    assert {(each.depth, each.shortcut) for each in built} == {
        (d, s) for d in (8, 14, 20) for s in ("A", "B", "C", "none")
    }


def test_every_pod_has_a_gpu_and_its_driver():
    jobs = [each for each in yaml.safe_load_all((JOBS / "kubernetes.yaml").read_text()) if each["kind"] == "Job"]
    limits = [job["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] for job in jobs]
    assert limits == [{"nvidia.com/gpu": 1}] * 2
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64" in (JOBS / "Dockerfile").read_text()


def test_the_pretrained_search(photos, hub):
    hub("timm/resnet50.a1_in1k")
    space = make_space(SearchSettings.gather(JOBS / "photos-pretrained.job.yaml", {}), open_data(photos))
    assert [space.job(point).plan.weights for point in space.points] == [
        f"timm/resnet{n}.a1_in1k" for n in (18, 34, 50)
    ]
