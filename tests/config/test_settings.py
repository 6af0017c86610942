import json

import pytest

from keras_resnet import UserError
from keras_resnet.config.architecture import NetworkOptions, family_of
from keras_resnet.config.recipe import resolve_recipe
from keras_resnet.config.search import SearchSettings
from keras_resnet.config.settings import TrainSettings
from keras_resnet.config.stored import RunRecord
from keras_resnet.models.introspection import record_of


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"depth": 21}, "such as 20 or 26"),
        ({"depth": 2}, "no depth 2"),
        ({"depth": 6002}, "limit of 2000"),
        ({"depth": 20, "shortcut": "E"}, "shortcut 'E'"),
        ({"depth": 20, "family": "imagenet"}, "not 20"),
        ({"depth": 20, "groups": 4}, "bottleneck"),
        ({"depth": 20, "stages": "1,1,1"}, "make depth 8"),
        ({"depht": 20}, "Did you mean 'depth'"),
    ],
)
def test_impossible_networks_are_named(values, message):
    with pytest.raises(UserError, match=message):
        NetworkOptions.of(values).architecture()


def test_the_family_is_settled_once_for_all_depths():
    assert [family_of(depths) for depths in ([50], [34, 50], [20, 50])] == ["imagenet", "imagenet", "cifar"]
    with pytest.raises(UserError, match="one family at a time"):
        family_of([18, 20])


def test_flags_override_a_config_as_people_type_it(tmp_path):
    path = tmp_path / "job.yaml"
    text = "Depths: 20, 32\r\nshortcuts: [a, None]\r\nlearning-rate: 1e-3\r\nepochs: 9\r\nflip: no\r\nsize:\r\n"
    path.write_text(text, encoding="utf-8-sig")
    settings = SearchSettings.gather(path, {"epochs": 2, "seed": None})
    assert (settings.depths, settings.shortcuts) == ((20, 32), ("A", "none"))
    assert (settings.learning_rate, settings.epochs, settings.flip, settings.size) == (0.001, 2, False, None)


def paper_recipe(depth, images, side):
    settings = TrainSettings(depth=depth)
    return resolve_recipe("paper", settings, settings.architecture(), images=images, side=side, flip=True)


def test_the_paper_recipes():
    cifar, imagenet = paper_recipe(20, 50_000, 32), paper_recipe(50, 1_281_167, 224)
    assert (cifar.steps, cifar.cuts, cifar.batch_size, cifar.shift) == (64_000, (32_000, 48_000), 128, 4)
    assert (cifar.optimizer, cifar.learning_rate, cifar.weight_decay, cifar.label_smoothing) == ("sgd", 0.1, 1e-4, 0)
    assert (cifar.warmup_steps, paper_recipe(110, 50_000, 32).warmup_steps) == (0, 400)
    assert (imagenet.epochs, imagenet.batch_size, imagenet.crop) == (90, 256, "scale_jitter")
    assert [cut / imagenet.steps_per_epoch for cut in imagenet.cuts] == [30, 60]


def test_run_json_holds_the_plan_whose_model_is_the_saved_one(digits_run):
    stored, record = json.loads((digits_run.folder / "run.json").read_text()), digits_run.record
    assert (stored["task"], stored["class_names"]) == ("classify", list("0123456789"))
    assert stored["preprocessing"]["height"] == 8 and stored["settings"]["carries_head"] is False
    assert RunRecord.of(stored) == record and record.learnt.keys() == {"trained_on"}
    assert record_of(digits_run.load_model()) == record.settings.model.replace(**record.learnt)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="Upgrade"):
        RunRecord.read(tmp_path / "run.json")
