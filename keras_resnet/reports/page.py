"""Render a template. Every value is escaped, and every picture is inside the page."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure
from PIL import Image

from keras_resnet.files import replacing, write_text

DPI = 100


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
    pages.filters["embedded"] = embedded
    pages.filters["percent"] = lambda share: "–" if share is None else f"{share:.1%}"  # noqa: RUF001
    return pages.get_template(template).render(**values)
