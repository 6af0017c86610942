"""Folders that hold one patient's or one clip's images."""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

from keras_resnet.config.data import DataOptions
from keras_resnet.data.readers.names import is_person, is_serial
from keras_resnet.data.readers.photos import ImageEntry
from keras_resnet.data.readers.walking import name_under


def grouped_by_folders(
    entries: list[ImageEntry], root: Path, options: DataOptions, notes: list[str]
) -> list[ImageEntry]:
    """Where no list gives groups, patients' folders do, and so do serial-numbered folders inside a class folder."""
    if options.group_column or any(entry.group for entry in entries):
        return entries

    @cache
    def group_of(folder: Path, labels: tuple[str, ...] | None) -> str:
        classes = {name for label in labels or () for name in label.split("/")}
        in_class = False
        for name in name_under(root, folder).split("/") if root in folder.parents else ():
            if name in classes:
                in_class = True
            elif is_person(name) or (in_class and is_serial(name)):
                return name
        return ""

    found = [replace(entry, group=group_of(entry.path.parent, entry.labels)) for entry in entries]
    if not (example := next((entry.group for entry in found if entry.group), None)):
        return entries
    by_class = defaultdict(set)
    for entry in found:
        by_class[entry.labels].add(entry.group)
    if all(len(groups) == 1 for groups in by_class.values()):
        notes.append(f"Each class has only one folder such as {example}/, so a split can't keep it on one side.")
        return entries
    notes.append(f"Each folder such as {example}/ stays on one side of a split. --group-column none ignores them.")
    return found
