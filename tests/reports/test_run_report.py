import re
from types import SimpleNamespace

import numpy as np
import pytest

from keras_resnet.left_out import describe_left_out
from keras_resnet.reports.charts import curves
from keras_resnet.reports.drawing import Picture
from keras_resnet.reports.page import render, weakest_first, write_run_report
from keras_resnet.tasks import task_of
from keras_resnet.tasks.metrics import Metric

ACCURACY = Metric("top1", "accuracy")
HEAD = {"epoch": 1, "step": 0, "phase": "head", "kept": True, "loss": 0.1, "val_loss": 0.3, "val_accuracy": 0.9}


def report(folder, run, labels, predicted, classes):
    model = run.record.model.replace(class_names=[f"<c{n}>" for n in range(classes)])
    record = run.record.replace(settings=run.record.settings.replace(model=model))
    task, scored = task_of(model), (np.eye(classes)[predicted], np.eye(classes)[labels])
    record = record.replace(metrics={"test": task.score(*scored)})
    values = {"part": "test", "mistakes": [], "won_search": False, **task.report_values(*scored, split=None)}
    write_run_report(folder, record, [HEAD], task=task, **values)
    return (folder / "report.html").read_text()


@pytest.mark.parametrize("kept", [True, False])
def test_discarded_epochs_are_shaded_and_apart_from_the_head(kept):
    epochs = [HEAD | {"epoch": n + 1, "step": 9 * n, "kept": kept, "val_loss": n} for n in (1, 2)]
    axes = curves([HEAD, *epochs], ACCURACY).axes[0]
    (line,) = [line for line in axes.lines if line.get_label() == "validation"]
    assert line.get_xydata().tolist() == [[1, 1], [2, 2]]
    assert [(span.get_x(), span.get_width()) for span in axes.patches] == ([] if kept else [(0.5, 2)])


def test_a_head_alone_has_a_row_and_no_curves(photo_run, tmp_path):
    page = report(tmp_path, photo_run, [0, 1, 2], [0, 1, 1], 3)
    assert "Only the head was fitted" in page and "<td>0.300</td>" in page and "image/png" not in page
    assert "Confusion matrix" in page
    bars = curves([HEAD], ACCURACY).axes[0]
    assert [label.get_text() for label in bars.get_yticklabels()] == ["validation", "training"]


def test_a_thousand_classes_show_the_weakest_and_the_commonest_confusions(photo_run, tmp_path):
    labels = np.repeat(np.arange(1000), 2)
    page = report(tmp_path, photo_run, labels, np.where(labels == 700, 3, labels), 1000)
    shown = re.findall(r"&lt;c(\d+)&gt;", re.sub(r"<details.*?</details>", "", page, flags=re.S))
    # The first is the majority baseline's.
    assert shown[:2] == ["0", "700"] and shown[21:] == ["700", "3"]
    assert "&lt;c999&gt;" in page and "<c700>" not in page and "Confusion matrix" not in page


def test_a_run_shows_as_a_card_in_which_names_stay_text(photo_run):
    classes = [row | {"recall": 0.5} for row in photo_run.metrics["test"]["classes"]]
    metrics = photo_run.metrics | {"test": photo_run.metrics["test"] | {"classes": classes}}
    card = type(photo_run)(photo_run.folder, photo_run.record.replace(metrics=metrics))._repr_html_()
    assert "Test accuracy" in card and "100.0%" in card and "data:image/png" in card
    assert "=red &amp; &lt;b&gt; (50.0%)" in card and "=red & <b>" not in card
    assert repr(photo_run).endswith("test_top1=1.0000)")


def test_files_left_out_are_counted_by_cause():
    left_out = {"big.png": "9000x9000 pixels is past the limit of 80 megapixels"}
    left_out |= {f"{n}.jpg": f"cut or damaged ({n} bytes not processed)" for n in range(500)}
    left_out |= {f"{name}.png": f"a copy of {name}2.png (test)" for name in "ab"}
    assert describe_left_out(left_out) == [
        "Left out 500 (cut or damaged): 0.jpg, 1.jpg, 2.jpg and 497 more",
        "Left out 2 (a copy of an image in another split): a.png, b.png",
        "Left out big.png: 9000x9000 pixels is past the limit of 80 megapixels",
    ]


def test_an_error_in_the_users_units_is_no_share_and_is_worst_when_high(photo_run, tmp_path):
    task, error = task_of(photo_run.record.model), Metric("mae", "MAE", sign=-1, is_share=False)
    task.metrics, task.metric, task.class_metric, task.baseline = {"mae": error}, "mae", "mae", lambda scores: None
    classes = [{"name": name, "count": 4, "mae": mae} for name, mae in [("age", 2.5), ("weight", 12.5)]]
    scores = {"mae": 7.5, "mae_interval": [6.25, 8.75], "count": 4, "groups": 4, "classes": classes}
    record, history = photo_run.record.replace(metrics={"test": scores}), [HEAD | {"val_mae": 31.5}]
    suspect = SimpleNamespace(label=[-1.0, 70.25], suggested=[30.0, 68.0], confidence=None)
    suspects = [(suspect, Picture("a.jpg", np.zeros((4, 4, 3), np.uint8)))]
    write_run_report(tmp_path, record, history, task=task, part=None, won_search=False, suspects=suspects)
    page = (tmp_path / "report.html").read_text().partition("<body>")[2].partition("<h2>Settings")[0]
    assert all(text in page for text in ("MAE <b>7.5</b>", "6.25 to 8.75", "<td>31.5</td>", "<b>-1, 70.25</b>"))
    weakest = weakest_first(classes, task)
    card = render("run_card.html", record=record, task=task, weakest=weakest, curves=None, report=None)
    assert re.search(r"Worst MAE:\s+weight \(12.5\), age \(2.5\)", card)
    assert not re.search(r"(?<!95)%|accuracy", page + card.replace("max-width: 100%", ""))
    axes = curves(history, error).axes[1]
    assert (axes.get_xlabel(), axes.patches[0].get_width()) == ("MAE", 31.5)
