"""What a detector shows and writes, and what it refuses."""

import csv
import html
import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageColor
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import keras_resnet as kr
from keras_resnet.config.search import SearchSettings
from keras_resnet.config.settings import PRETRAINED_SEARCH_SHORTCUTS
from keras_resnet.data.dataset import Split
from keras_resnet.data.sources import open_data
from keras_resnet.data.targets import DIFFICULT, PLAIN, Boxes
from keras_resnet.inference.pictures import draw_boxes
from keras_resnet.reports.drawing import FALSE, FOUND, IGNORED, MISSED, PALETTE
from keras_resnet.reports.page import embedded
from keras_resnet.search.space import _points
from keras_resnet.tasks import TASKS
from tests.helpers import command
from tests.shapes import KINDS, SMALL_DETECTOR, write_shapes


def extent(picture, colour):
    """The box around all pixels of a colour, as fractions."""
    rows, columns = np.nonzero((np.asarray(picture) == ImageColor.getrgb(colour)).all(-1))
    return np.array([columns.min(), rows.min(), columns.max(), rows.max()]) / np.tile(picture.size, 2)


def test_the_report_draws_each_outcome_where_it_lies():
    task, size = TASKS["detect"](["_a $^$", "b"], [0.5, 0.5]), (100, 200)
    found, missed, false, hard = [10, 20, 40, 50], [60, 20, 90, 50], [110, 60, 150, 90], [160, 10, 190, 40]
    truth = [Boxes.from_pixels([found, missed, hard], [0, 1, 1], size, marks=np.array([PLAIN, PLAIN, DIFFICULT]))]
    # The missed box is predicted, but below the threshold.
    predicted = [Boxes.from_pixels([found, hard, false, missed], [0, 1, 0, 1], size, scores=[0.9, 0.8, 0.7, 0.3])]
    perfect = Boxes.from_pixels([found], [0], size)
    truth, predicted = task.collect([perfect, *truth]), task.collect([perfect, *predicted])
    split = Split.whole(np.zeros((2, *size, 1), np.uint8), truth, ["perfect", "flawed"], ["", ""])
    values = task.report_values(predicted, truth, split)
    (worst,) = values["worst_pictures"]
    assert (worst.name, values["box_counts"]) == ("flawed", {"found": 2, "missed": 1, "false": 1})
    for outcome, box in (FOUND, found), (MISSED, missed), (FALSE, false), (IGNORED, hard):
        # A caption stands above the box, and may be wider.
        assert extent(worst.picture, outcome.colour)[[0, 3]] == pytest.approx([box[0] / 200, box[3] / 100], abs=0.01)
    figure = values["precision_recall"]
    assert [line.get_ydata().mean() for line in figure.axes[0].lines] == pytest.approx([100, 100])
    assert [text.get_text().strip() for text in figure.legends[0].get_texts()] == ["_a $^$", "b"] and embedded(figure)


def test_a_detectors_report_and_card_have_no_classifier_parts(detector_run):
    page = (detector_run.folder / "report.html").read_text()
    assert "Precision and recall" in page and "Worst pictures" in page
    assert html.escape("<disc> & co") in page and "<disc>" not in page
    assert not [part for part in ("Grad-CAM", "mislabelled", "Validation loss", "confident") if part in page]
    assert f"{detector_run.metrics['test']['map']:.1%}" in detector_run._repr_html_()


def test_a_drawn_box_lies_on_its_object():
    prediction = {"boxes": [[20, 30, 140, 80]], "labels": ["b"], "scores": [0.9]}
    picture = draw_boxes(np.zeros((100, 200, 3), np.uint8), prediction, ["a", "b"])
    assert extent(picture, PALETTE[1])[[0, 2, 3]] == pytest.approx([0.1, 0.7, 0.8], abs=0.005)


def test_predict_writes_rows_pictures_and_results_and_replaces_only_its_own(detector_run, shapes, tmp_path, capsys):
    photos, table, results = tmp_path / "photos", tmp_path / "boxes.csv", tmp_path / "results.json"
    (photos / "drawn").mkdir(parents=True)
    shutil.copy(shapes / "test/0.png", photos / "a.png")
    Image.new("RGB", (90, 70), "white").save(photos / "blank.png")
    (photos / "cut.png").write_bytes(b"\x89PNG")
    Image.new("RGB", (90, 70), "white").save(theirs := photos / "drawn/a.boxes.jpg")
    before, flags = theirs.read_bytes(), ("--draw", photos / "drawn", "--csv", table, "--coco", results)
    assert command("predict", detector_run.folder, photos, *flags) == 1
    text = capsys.readouterr().out
    assert command("predict", detector_run.folder, photos, *flags, "--json") == 1
    first, blank, _ = map(json.loads, capsys.readouterr().out.splitlines())
    assert theirs.read_bytes() == before and len(list((photos / "drawn").iterdir())) == 4
    assert first["drawing"].endswith("a-photos.boxes.jpg") and first["boxes"] and not blank["boxes"]
    assert f"{first['labels'][0]} {first['scores'][0]:.1%} [" in text and "blank.png: no object" in text
    rows = list(csv.DictReader(table.read_text().splitlines()))
    boxes = [[float(row[side]) for side in ("left", "top", "right", "bottom")] for row in rows if row["label"]]
    assert boxes == first["boxes"] and len(rows) == len(boxes) + 3 and sum(bool(row["error"]) for row in rows) == 1
    best = json.loads(results.read_text())[0]
    category = detector_run.class_names.index(first["labels"][0]) + 1
    assert (best["image_id"], best["category_id"], best["file_name"]) == (1, category, first["file"])


def test_coco_results_score_as_the_run_does(detector_run, shapes, tmp_path, capsys):
    data, annotations, results = open_data(shapes), tmp_path / "truth.json", tmp_path / "results.json"
    split = data.splits["test"]
    truth = {
        "images": [{"id": 500 - n, "file_name": name.split("/")[-1]} for n, name in enumerate(split.names)],
        "categories": [{"id": 9 - n, "name": name} for n, name in enumerate(data.class_names)],
        "annotations": [
            {"image_id": 500 - n, "category_id": 9 - label, "bbox": [x, y, right - x, bottom - y]}
            for n, boxes in enumerate(split.labels)
            for (x, y, right, bottom), label in zip(boxes.pixels.tolist(), boxes.classes.tolist(), strict=True)
        ],
    }
    for number, each in enumerate(truth["annotations"], 1):
        each.update(id=number, area=1, iscrowd=0)
    annotations.write_text(json.dumps(truth))
    predict, photos = ("predict", detector_run.folder), sorted(shapes.glob("test/*.png"))
    assert not command(*predict, *photos, "--coco", results, "--coco-ids", annotations)
    coco = COCO(annotations)
    scored = COCOeval(coco, coco.loadRes(str(results)), "bbox")
    scored.evaluate(), scored.accumulate(), scored.summarize()
    assert scored.stats[0] == pytest.approx(detector_run.metrics["test"]["map"], abs=0.005)

    # The same ids are the default for a run that was trained on this file.
    record = detector_run.record.replace(data=detector_run.record.data.replace(source=str(annotations)))
    record.write(shutil.copytree(detector_run.folder, tmp_path / "run") / "run.json")
    assert not command("predict", tmp_path / "run", *photos, "--coco", tmp_path / "default.json")
    assert (tmp_path / "default.json").read_text() == results.read_text()

    assert command(*predict, shapes / "train/99.png", "--coco", results, "--coco-ids", annotations)
    assert "doesn't list" in capsys.readouterr().err
    assert command(*predict, photos[0], "--coco", annotations) and json.loads(annotations.read_text()) == truth


@pytest.mark.parametrize(
    "line",
    [
        "review RUN",
        "prune RUN --out OUT --max-params 1000",
        "study lesion RUN --data DATA --out OUT",
        "study degradation DATA --out OUT",
        "predict RUN DATA --explain OUT",
        "predict RUN DATA --embeddings OUT.npz",
        "evaluate RUN --data DATA --crops 10",
        "evaluate RUN --data DATA --multi-scale",
        "evaluate RUN RUN --data DATA",
    ],
)
def test_commands_for_labels_refuse_a_detector(line, detector_run, shapes, tmp_path, capsys):
    words = {"RUN": detector_run.folder, "DATA": shapes, "OUT": tmp_path / "out", "OUT.npz": tmp_path / "out.npz"}
    assert command(*(words.get(word, word) for word in line.split()))
    assert "and this one finds objects" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_calls_for_labels_refuse_a_detector(detector_run, shapes):
    detector, data, photo = kr.load(detector_run), kr.dataset(shapes), shapes / "test/0.png"
    calls = [(detector.embed, photo), (detector.explain, photo), (kr.fit_head, detector.model, data)]
    for call, *arguments in [*calls, (kr.FineTuning, data)]:
        with pytest.raises(kr.UserError, match="and this one finds objects"):
            call(*arguments)


def test_a_classifier_draws_no_boxes(backbone_run, shapes, tmp_path, capsys):
    assert command("predict", backbone_run.folder, shapes / "test/0.png", "--draw", tmp_path)
    assert "--draw is for a model that finds objects" in capsys.readouterr().err


def test_the_default_search_on_boxes_has_three_pretrained_networks(shapes):
    points = _points(SearchSettings(), open_data(shapes), PRETRAINED_SEARCH_SHORTCUTS)
    assert [point.name for point in points if point.pretrained] == ["d18-B", "d34-B", "d34-D"] and len(points) == 3


@pytest.mark.usefixtures("in_process")
def test_a_search_of_detectors_is_ranked_limited_and_compared(detector_run, shapes, tmp_path, capsys):
    small = SMALL_DETECTOR | {"epochs": 2, "width": None, "widths": (0.125, 1), "shortcuts": "A,B", "max_params": 2e6}
    search = kr.tune(write_shapes(tmp_path / "shapes", 40), tmp_path / "search", **small)
    scored = [row for row in search.trials if row["status"] == "completed"]
    assert len(scored) == 2 and [row["status"] for row in search.trials].count("ruled_out") == 2
    loser, winner = sorted(scored, key=lambda row: row["name"] == search.best["name"])
    assert loser["against_winner"]["difference"] == pytest.approx(loser["val_map"] - winner["val_map"])
    assert loser["val_map"] <= winner["val_map"] and winner["val_loss"] is None
    page = (search.folder / "report.html").read_text() + search._repr_html_()
    assert "corrected for the choice" in page and "gets right" not in page
    tuner = kr.load_tuner(search)
    assert tuner.oracle.get_best_trials()[0].score == winner["val_map"]
    model, data = tuner.get_best_models()[0], kr.dataset(shapes, size="72x96")
    assert data.class_names == list(KINDS)
    history = model.fit(data.val, epochs=1, verbose=0, callbacks=[kr.Report(tmp_path / "own", data)]).history
    assert np.isfinite(history["loss"][0]) and "Worst pictures" in (tmp_path / "own/report.html").read_text()

    weak, good = kr.compare([search, detector_run], shapes)["models"]
    assert good["map"] == pytest.approx(detector_run.metrics["test"]["map"], abs=0.005)
    assert weak["against_best"]["difference"] == pytest.approx(weak["map"] - good["map"])
    assert not weak["against_best"]["tied"]
