"""A COCO or YAML file as DATA, and the folder that goes with it."""

import os
from dataclasses import replace
from pathlib import Path

from keras_resnet.config.data import DataOptions
from keras_resnet.console import tracked
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.readers.boxes.assembling import assembled
from keras_resnet.data.readers.boxes.coco import read_coco
from keras_resnet.data.readers.boxes.pictures import Pictures, plain
from keras_resnet.data.readers.boxes.yolo import read_yolo
from keras_resnet.data.readers.boxes.yolo_yaml import YAML_SUFFIXES, Description, read_description
from keras_resnet.data.readers.walking import files_under, is_image
from keras_resnet.errors import UserError

BOX_SUFFIXES = (".json", *YAML_SUFFIXES)


def read_box_file(path: Path, options: DataOptions) -> Dataset:
    if options.boxes is False:
        raise UserError(f"{path} can only give boxes. For --no-boxes, give the folder of images as DATA.")
    return _read_yaml(path, options) if path.suffix.lower() in YAML_SUFFIXES else _read_json(path, options)


def _read_json(path: Path, options: DataOptions) -> Dataset:
    beside_images = plain(path.parent.name).startswith(("annotation", "label"))
    pictures, _ = _listing([path.parent.parent if beside_images else path.parent])
    if (reading := read_coco(pictures, [path])) is None:
        raise UserError(f"{path} is not a COCO file with `images`, `categories` and `annotations` that have a `bbox`.")
    if len({each.part for each in reading.annotations}) == 1:
        # The user chose these images, whatever split they were meant for.
        reading.annotations = [replace(each, part=None) for each in reading.annotations]
    return assembled(reading, pictures, str(path.resolve()), options, [])


def _read_yaml(path: Path, options: DataOptions) -> Dataset:
    if (description := read_description(path)) is None:
        raise UserError(f"{path} is not a YOLO data file: it has no `names`. A file of settings goes after --config.")
    folders = _folders(description)
    pictures, others = _listing(folders)
    others = [path, *(other for other in others if other.suffix.lower() not in YAML_SUFFIXES)]
    if (reading := read_yolo(pictures, others)) is None:
        raise UserError(f"No image in {pictures.root} has a YOLO label file with a box. Check the paths in {path}.")
    notes = [f"{path.name} leads to {folder}." for folder in folders if not folder.is_relative_to(path.parent)]
    return assembled(reading, pictures, str(path.resolve()), options, notes)


def _folders(description: Description) -> list[Path]:
    """The folders with the images and their labels. The user gave this file, so its paths may lead elsewhere."""
    home, found = description.file.parent, set()
    for _, entry in description.entries:
        written = description.as_written(entry)
        # A copy of a set still has the original's `path`, so what lies beside the file comes first.
        near = [path for path in written if path.is_relative_to(home)]
        near += [home.joinpath(*ending) for ending in description.endings(entry)]
        if place := next(filter(os.path.exists, [*near, *written]), None):
            above = (each.parent for each in [place, *place.parents][:3] if plain(each.name) == "images")
            found.add(home if place in near else next(above, place if place.is_dir() else place.parent))
    return sorted(folder for folder in found if not found.intersection(folder.parents)) or [home]


def _listing(folders: list[Path]) -> tuple[Pictures, list[Path]]:
    files = list(tracked("Listing files", (path for each in folders for path in files_under(each)), None, "file"))
    images = [path for path in files if is_image(path)]
    return Pictures(Path(os.path.commonpath(folders)), images), sorted(set(files) - set(images))
