"""A search as Keras Tuner and TensorBoard see it."""

import random
import tarfile

import keras_tuner
import numpy as np
import pytest
from tensorboard import context
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

import keras_resnet as kr
from tests.helpers import ROOT
from tests.search.test_strategy import GRID, Simulated, deeper_is_better


@pytest.fixture
def released(tmp_path):
    with tarfile.open(ROOT / "tests/stored/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def hparams_table(folder):
    """What TensorBoard's HParams view asks its own backend for."""
    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(folder))
    events.Reload()
    provider = data_provider.MultiplexerDataProvider(events, str(folder))
    backend = backend_context.Context(base_plugin.TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(slice_size=100, allowed_statuses=api_pb2.Status.values())
    groups = list_session_groups.Handler(context.RequestContext(), backend, "", request).run().session_groups
    return {
        group.name: {name: getattr(value, value.WhichOneof("kind")) for name, value in group.hparams.items()}
        | {metric.name.tag: metric.value for metric in group.metric_values}
        for group in groups
    }


def test_a_released_search_opens_as_a_tuner_and_nothing_is_written(released, capsys):
    folder = released / "search"
    before, state = sorted(folder.rglob("*")), random.getstate()
    tuner = kr.load_tuner(folder)
    assert isinstance(tuner, keras_tuner.Tuner)
    assert [hp.values for hp in tuner.get_best_hyperparameters(5)] == [
        {"shortcut": "A", "width": 0.25},
        {"shortcut": "none", "width": 0.25},
    ]
    tuner.results_summary()
    assert "Trial A-w0.25 summary" in capsys.readouterr().out
    models = tuner.get_best_models(5)
    assert (sorted(folder.rglob("*")), random.getstate()) == (before, state)
    for model, run in zip(models, ("best", "trials/none-w0.25"), strict=True):
        np.testing.assert_array_equal(model.get_weights()[-2], kr.load(folder / run).model.get_weights()[-2])
    images = np.zeros((2, *models[0].input_shape[1:]))
    assert models[0].evaluate(images, np.array([0, 1]), verbose=0, return_dict=True)["accuracy"] == 0.5
    assert tuner.hypermodel.build(tuner.get_best_hyperparameters()[0]).count_params() == models[0].count_params()
    with pytest.raises(kr.UserError, match=r"kr\.tune"):
        tuner.search(images)


def test_a_saved_project_opens_in_a_stock_tuner_and_in_tensorboard(released):
    folder = released / "search"
    kr.load_tuner(folder).save()
    events = sorted(folder.glob("tuner/*/events.*"))
    kr.load_tuner(folder).save()
    assert sorted(folder.glob("tuner/*/events.*")) == events
    stock = keras_tuner.RandomSearch(lambda hp: None, "val_loss", directory=folder, project_name="tuner")
    assert [hp.values for hp in stock.oracle.get_space().space] == [["A", "none"], [0.25]]
    trial = stock.oracle.get_trial("none-w0.25")
    assert (trial.status, trial.score, len(trial.metrics.get_history("loss"))) == ("COMPLETED", 1, 4)
    table = hparams_table(folder)
    assert {name: (row["shortcut"], row["val_top1"], row["parameters"]) for name, row in table.items()} == {
        "A-w0.25": ("A", 1, 430),
        "none-w0.25": ("none", 1, 430),
    }


def test_an_unfinished_search_shows_what_it_has(released):
    tuner = kr.load_tuner(released / "killed-search")
    (trial,) = tuner.oracle.get_best_trials(5)
    assert (trial.hyperparameters.values, trial.score) == ({"shortcut": "A", "width": 0.25}, 1)
    assert trial.metrics.get_last_value("parameters") == 430 and len(tuner.get_best_models(5)) == 1
    with pytest.raises(kr.UserError, match="holds no search"):
        kr.load_tuner(released / "run")


def test_seeds_are_executions_and_failed_or_stopped_trials_never_lead(tmp_path):
    def accuracy(values, spec):
        early = 0.2 * (spec.percent == 25)
        return None if values["shortcut"] == "C" else deeper_is_better(values, spec) + early + spec.repeat / 100

    search = Simulated(tmp_path, **GRID, strategy="halving", repeats=2, finalists=1)
    search.store.write(search.store.read().replace(status="finished", result=search.run(accuracy)[1]))
    oracle = kr.load_tuner(tmp_path).oracle
    best = oracle.get_best_trials(100)
    assert [trial.status for trial in best] == ["COMPLETED"] * 2 + ["STOPPED"] * 7
    assert (best[0].trial_id, best[0].score) == ("d20-B", pytest.approx(0.725))
    assert best[0].metrics.get_history("val_top1")[0].value == pytest.approx([0.72, 0.73])
    assert (oracle.get_trial("d8-C").status, oracle.get_trial("d8-C").message) == ("FAILED", "NaN")
