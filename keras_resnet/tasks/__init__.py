"""What is learnt from an image. All that differs between tasks is here, in one class for each."""

from collections.abc import Mapping, Sequence
from typing import Any

from keras_resnet.config.model import ModelInterface
from keras_resnet.errors import UserError
from keras_resnet.tasks.base import UNFAMILIAR, Task, require
from keras_resnet.tasks.classify import Classify
from keras_resnet.tasks.detect import Detect
from keras_resnet.tasks.image_level import ImageLabels, ImageLevel
from keras_resnet.tasks.multilabel import MultiLabel
from keras_resnet.tasks.regress import Regress

__all__ = ["TASKS", "Classify", "Detect", "ImageLabels", "ImageLevel", "MultiLabel", "Task", "require", "task_of"]

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classify, MultiLabel, Regress, Detect)}


def task_of(interface: ModelInterface) -> Task:
    if interface.task not in TASKS:
        raise UserError(f"The model's task, {interface.task!r}, is unknown to this version. Upgrade keras-resnet.")
    return TASKS[interface.task].of(interface)


def scoring_of(result: Mapping[str, Any]) -> tuple[type[Task], str]:
    """A search's task, and the key of the score that ranked. Results of older formats may name neither."""
    task = TASKS[result.get("task", "classify")]
    return task, result.get("metric", task.metric)


def ranking_note(task: Task | type[Task], metric: str, asked: bool) -> str:
    why = "" if asked or metric == task.metric else f", since {task.other_metric_reason}. --metric chooses another"
    return f"The score that ranks is {task.metrics[metric]}{why}."


def task_of_ensemble(members: Sequence[Task]) -> Task:
    first, *others = members
    for other in others:
        if odd := set(first.class_names) ^ set(other.class_names):
            raise UserError(f"An ensemble's models need the same classes, but only some have {min(odd)!r}.")
    whole = [require(each, ImageLevel, "An ensemble") for each in members if others]
    return whole[0].averaged_with(whole[1:]) if others else first


def task_of_reply(row: Mapping[str, Any]) -> type[Task] | None:
    """The task whose outputs a server's row holds."""
    return next((task for task in TASKS.values() if set(row) - {"ok", UNFAMILIAR} == task.served_outputs), None)
