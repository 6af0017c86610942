"""What is learnt from an image. All that differs between tasks is here, in one class for each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_resnet.config.model import ModelInterface
from keras_resnet.errors import UserError
from keras_resnet.tasks.base import UNFAMILIAR, Task
from keras_resnet.tasks.classify import Classify
from keras_resnet.tasks.detect import Detect
from keras_resnet.tasks.multilabel import MultiLabel

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classify, MultiLabel, Detect)}


def task_of(interface: ModelInterface) -> Task:
    if interface.task not in TASKS:
        raise UserError(f"The model's task, {interface.task!r}, is unknown to this version. Upgrade keras-resnet.")
    return TASKS[interface.task](interface.class_names, interface.thresholds, interface.preprocessing)


def scoring_of(result: Mapping[str, Any]) -> tuple[type[Task], str]:
    """A search's task, and the key of the score that ranked. Results of older formats may name neither."""
    task = TASKS[result.get("task", "classify")]
    return task, result.get("metric", task.metric)


def task_of_ensemble(members: Sequence[Task]) -> Task:
    """The first member's classes, with the mean of the members' thresholds."""
    first = members[0]
    for other in members[1:]:
        if odd := set(first.class_names) ^ set(other.class_names):
            raise UserError(f"An ensemble's models need the same classes, but only some have {min(odd)!r}.")
        if other.name != first.name:
            raise UserError(f"An ensemble's models need the same task, but have {first.name} and {other.name}.")
    thresholds = [each.thresholds[each.columns_of(first.class_names)] for each in members]
    return type(first)(first.class_names, np.mean(thresholds, 0), first.preprocessing)


def task_of_reply(row: Mapping[str, Any]) -> type[Task] | None:
    """The task whose outputs a server's row holds."""
    return next((task for task in TASKS.values() if set(row) - {"ok", UNFAMILIAR} == task.served_outputs), None)
