"""The points of a search on photos."""

import pytest

from keras_resnet import UserError
from keras_resnet.config.search import SearchSettings
from keras_resnet.data.sources import open_data
from keras_resnet.search.results import SearchStore
from keras_resnet.search.space import make_space, recorded_point
from keras_resnet.search.trial import reuse_features

TV = "timm/resnet18.tv_in1k"


@pytest.fixture
def space(photos, hub):
    hub("timm/resnet18.a1_in1k")
    return lambda *shortcuts, **settings: make_space(SearchSettings.of(settings), open_data(photos), *shortcuts)


def test_the_default_has_both_pretrained_shortcuts_and_an_older_search_keeps_its_one(space):
    assert [point.name for point in space().points if point.pretrained] == ["d18-B", "d34-B", "d34-D", "d50-B", "d50-D"]
    assert (len(space().points), [point.name for point in space(["B"]).points]) == (5, ["d18-B", "d34-B", "d50-B"])


def test_named_weights_bring_their_network_and_each_is_tried_once(space, hub):
    hub(TV)
    settings = {"weights": ["imagenet", TV, "timm/resnet18.a1_in1k"], "depths": "18", "sizes": "32,32x64"}
    found = space(**settings)
    names = [f"d18-B-{weights}-s{size}" for weights in ("imagenet", "resnet18.tv_in1k") for size in ("32x32", "32x64")]
    assert [point.name for point in found.points] == names
    point, plan = found.points[-1], found.job(found.points[-1]).plan
    assert (plan.weights, plan.preprocessing.shape) == (TV, (32, 64, 3))
    assert recorded_point(point.name, plan, SearchSettings.of(settings)).values == point.values
    with pytest.raises(UserError, match="bring their own depth"):
        space(weight_sets=TV, depths="34")


def test_features_pass_only_between_trials_of_one_network(space, tmp_path):
    found, store = space(depths="18", sizes="32,64", learning_rates="0.1,0.2"), SearchStore(tmp_path, None, None, None)
    files = [tmp_path / "trials" / point.name / "checkpoints/head.safetensors" for point in found.points]
    files[0].parent.mkdir(parents=True)
    files[0].write_text("features")
    for point, file in zip(found.points, files, strict=True):
        reuse_features(found, store, point, file.parents[1])
    assert [file.exists() for file in files] == [True, True, False, False]
