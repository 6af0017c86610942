"""Prediction in bfloat16, and what it changes."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, get_args

import keras
import numpy as np

from keras_resnet.config.stored import Precision
from keras_resnet.errors import UserError
from keras_resnet.models.backbone import Stages
from keras_resnet.models.record import networks_in
from keras_resnet.runtime.gpus import find_gpus
from keras_resnet.runtime.precision import BFLOAT16_CAPABILITY
from keras_resnet.runtime.private import all_layers, onednn_is_on
from keras_resnet.runtime.processor import instruction_sets
from keras_resnet.tasks.base import Task

# From a batch of views to their probabilities.
Network = Callable[[list[np.ndarray]], np.ndarray]


def check_precision(precision: str | None) -> None:
    if precision not in (None, *get_args(Precision)):
        raise UserError(f"The precision must be {' or '.join(get_args(Precision))}, not {precision!r}.")


def why_bfloat16_is_slow(*, on_cpu: bool = False) -> str | None:
    """None where this machine computes in it natively."""
    if not on_cpu and (gpus := find_gpus()):
        return None if gpus[0].compute_capability >= BFLOAT16_CAPABILITY else f"{gpus[0].name} has no bfloat16 units"
    if "avx512_bf16" not in instruction_sets():
        return "This processor has no bfloat16 instructions (AVX512-BF16 or AMX)"
    if keras.backend.backend() == "tensorflow" and not onednn_is_on():
        return "TensorFlow uses the processor's bfloat16 instructions only with TF_ENABLE_ONEDNN_OPTS=1"
    return None


def use_bfloat16(model: keras.Model) -> None:
    """For the stem and the stages. The weights, the normalisation and the head stay float32."""
    for stage in (stage for network in networks_in(model) for stage in Stages(network)):
        for layer in stage.layers:
            layer.dtype_policy = "mixed_bfloat16"


@contextmanager
def in_float32(model: keras.Model) -> Iterator[None]:
    """Mixed precision keeps its weights in float32, so only the policies have to change."""
    policies = [(layer, layer.dtype_policy) for layer in all_layers(model) if layer.compute_dtype != "float32"]
    try:
        for layer, _ in policies:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer, policy in policies:
            layer.dtype_policy = policy


def agreement(task: Task, found: np.ndarray, exact: np.ndarray) -> dict[str, Any]:
    """The share of predictions that are float32's, and the largest difference in a probability."""
    same, gap = task.agreement(found, exact)
    return {"agreement": same, "gap": gap, "images": len(exact)}


def beside_float32(task: Task, network: Network, exact: Network, batches: Sequence[list[np.ndarray]]) -> str:
    """Only the last batch is timed, because the first one compiles."""
    rows, milliseconds = [], []
    for run in network, exact:
        warm = [run(batch) for batch in batches[:-1] or batches]
        start = time.perf_counter()
        last = run(batches[-1])
        milliseconds.append(1000 * (time.perf_counter() - start) / len(last))
        rows.append(np.concatenate([*warm[: len(batches) - 1], last]))
    found, count = agreement(task, *rows), len(rows[0])
    return (
        f"bfloat16 takes {milliseconds[0]:.2f} ms an image (float32: {milliseconds[1]:.2f}). "
        f"Same prediction as float32 on {found['agreement']:.1%} of the predictions for the first {count} images, "
        f"with scores within {found['gap']:.2g}."
    )
