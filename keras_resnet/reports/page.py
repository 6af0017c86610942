"""Pages from templates. Every value is escaped, and every picture is inside the page."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure
from PIL import Image

from keras_resnet.config.stored import RunRecord
from keras_resnet.files import replacing, write_text
from keras_resnet.left_out import by_cause
from keras_resnet.reports.charts import History, curves, numbered
from keras_resnet.reports.drawing import Picture
from keras_resnet.runs import CURVES_FILE

DPI = 100
# A report's list of settings leaves out these fields of the model's record.
LONG_FIELDS = {"class_names", "trained_on"}


def embedded(picture: Figure | Image.Image) -> str:
    content = io.BytesIO()
    if isinstance(picture, Figure):
        picture.savefig(content, format="png", dpi=DPI)
    else:
        picture.save(content, "JPEG", quality=88)
    kind = "png" if isinstance(picture, Figure) else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=DPI)


def write_page(path: Path, template: str, **values: Any) -> None:
    write_text(path, render(template, **values))


def render(template: str, **values: Any) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("keras_resnet.reports"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    pages.filters |= {"embedded": embedded, "score": _score, "percent": _score}
    return pages.get_template(template).render(**values)


def _score(value: float | None, metric: Any = None) -> str:
    """As its `Metric` shows it. Without one, it is a share."""
    if value is None:
        return "\N{EN DASH}"
    return metric.format(value, 1) if metric else f"{value:.1%}"


def write_review_page(path: Path, suspects: list[tuple[Any, Picture]], result: dict[str, Any]) -> None:
    write_page(path, "review.html", suspects=suspects, result=result)


def weakest_first(classes: list[dict[str, Any]], task: Any) -> list[dict[str, Any]]:
    """Each class's scores. Of equals, the class with more images comes first, and one with none comes last."""
    sign = getattr(task.metrics.get(task.class_metric), "sign", 1)
    return sorted(classes, key=lambda row: (not row["count"], sign * (row[task.class_metric] or 0), -row["count"]))


def write_run_report(folder: Path, record: RunRecord, history: History, *, task: Any, **values: Any) -> None:
    """`values` are for the templates: the scored `part`, its `mistakes`, and whatever the task's own template needs."""
    figure = curves(history, task.metrics[task.metric])
    save_figure(figure, folder / CURVES_FILE)
    # In a user's own `fit`, the plan describes only the data.
    settings = values.get("own_fit") or record.settings.model_dump(mode="json", exclude={"model": LONG_FIELDS})
    write_page(
        folder / "report.html",
        "run.html",
        record=record,
        task=task,
        curves=figure,
        history=numbered(history),
        left_out=by_cause(record.data.left_out),
        weakest_first=weakest_first,
        phases=[row for row in history if "phase" in row],
        settings=json.dumps(settings | {"versions": record.versions}, indent=2),
        **values,
    )
