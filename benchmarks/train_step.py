"""Time ResNet-20 and ResNet-50 training steps beside stock Keras layers and PyTorch, on whichever device is there.

python -m benchmarks.train_step [--depths 20 50] [--rows best|usual|all] [--batch N]
"""

import argparse
import resource
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any
from unittest import mock

import numpy as np

from benchmarks.contest import Contestant, take_turns

if TYPE_CHECKING:
    # The peer's environment imports this module too, without the package's dependencies.
    from keras_resnet.config.stored import RuntimeRecord

MULTIPLY_ADDS = {20: 40.55e6, 50: 3.858e9}
# Steps in one timed call, by depth and GPU. No side waits for its device before the last. Ours include starting `fit`.
STEPS = {(20, False): 50, (50, False): 6, (20, True): 400, (50, True): 40}


def machine(variants: bool) -> tuple["RuntimeRecord", dict[bool, float]]:
    """The runtime of `train`, and matrix multiplication's operations per second, by whether precision is mixed."""
    import keras

    from keras_resnet.runtime.precision import choose_runtime
    from keras_resnet.serving.latency import median_ms

    runtime = choose_runtime()
    side = 2048 if runtime.device == "CPU" else 8192

    def rate(precision: str) -> float:
        # Random values, because a GPU multiplies constant ones faster.
        matrix = keras.random.normal((side, side), dtype=precision.removeprefix("mixed_"), seed=0)
        return 2e3 * side**3 / median_ms(lambda: float((matrix @ matrix)[0, 0]), 2)

    rates = {False: rate("float32")}
    if variants or runtime.precision != "float32":
        rates[True] = rate(choose_runtime("mixed").precision)
    return runtime, rates


def train_steps(depth: int, shape: tuple[int, ...], steps: int, mixed: bool, xla: bool) -> Callable[[], Any]:
    """The step of the `train` command with the paper's SGD, in a process set up as the command's is."""
    from keras_resnet.runtime.processes import keep_freed_memory

    keep_freed_memory()
    import keras

    from keras_resnet.config.settings import TrainSettings
    from keras_resnet.data.loader import Loader
    from keras_resnet.data.sources import open_data
    from keras_resnet.runtime.precision import choose_runtime
    from keras_resnet.training.plan import make_job, starting_weights
    from keras_resnet.training.steps import fit_steps, training_model

    names = [str(number) for number in range(10 if depth == 20 else 1000)]
    data = open_data(dict(zip(("x_train", "y_train"), random_batch(shape), strict=True), class_names=names))
    settings = TrainSettings(depth=depth, recipe="paper", batch_size=shape[0], learning_rate=0.01, epochs=10**6)
    job = make_job(starting_weights(settings, data), data, settings)
    runtime = choose_runtime("mixed" if mixed else "float32", xla)
    loader = Loader(data.splits["train"], job.task.targets, job.plan)
    model, loader = training_model(job.build(runtime.precision), job.plan.recipe.phases[0], loader, job.task, runtime)
    # One batch that is on the device already, as PyTorch gets.
    batch = tuple(map(keras.ops.convert_to_tensor, loader.at(0)))
    loader.at = lambda step: batch
    stop = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: setattr(model, "stop_training", True))
    return lambda: fit_steps(model, loader, range(steps), runtime, stop, lambda: steps)


def own_fit(depth: int, shape: tuple[int, ...], steps: int, mixed: bool, xla: bool, stock: bool) -> Callable[[], Any]:
    import keras

    import keras_resnet as kr
    from keras_resnet.models import blocks

    swapped = {"FusedBatchNormalization": keras.layers.BatchNormalization, "DirectConv2D": keras.layers.Conv2D}
    with mock.patch.dict(vars(blocks), swapped if stock else {}):
        model = kr.ResNet(depth, precision="mixed" if mixed else "float32")
    model.compile(keras.optimizers.SGD(0.01, 0.9), "sparse_categorical_crossentropy", jit_compile=xla)
    batch = tuple(map(keras.ops.convert_to_tensor, random_batch(shape)))
    return lambda: model.fit((batch for _ in range(steps + 1)), steps_per_epoch=steps, shuffle=False, verbose=0)


def torch_steps(*arguments: Any) -> Callable[[], Any]:
    from benchmarks import peers

    return peers.steps(*arguments)


def random_batch(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.integers(0, 256, shape, np.uint8), rng.integers(0, 10, shape[0], np.int32)


def peak_gb(peer: bool, gpu: bool) -> float:
    if not gpu:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    if peer:
        import torch

        return torch.cuda.max_memory_allocated() / 1e9
    import keras

    if keras.backend.backend() == "jax":
        import jax

        return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"] / 1e9
    import tensorflow as tf

    return tf.config.experimental.get_memory_info("GPU:0")["peak"] / 1e9


def entries(runtime: "RuntimeRecord", rows: str) -> dict[str, tuple[Any, ...]]:
    """Each contestant's step maker with its arguments. The first is the default of `train`."""
    usual, xla, gpu = runtime.precision != "float32", runtime.xla, runtime.device != "CPU"
    found: dict[str, tuple[Any, ...]] = {}
    for mixed in (usual, not usual) if rows == "all" else (usual,):
        precision = "mixed" if mixed else "float32"
        found[f"keras-resnet train, {precision}"] = (train_steps, mixed, xla)
        if rows != "best":
            found[f"your own fit, {precision}"] = (own_fit, mixed, xla, False)
        # On JAX our layers are the stock ones, and XLA can't be turned off.
        if rows != "best" and runtime.backend != "jax":
            found[f"stock Keras layers, {precision}"] = (own_fit, mixed, xla, True)
        if rows == "all" and runtime.backend != "jax":
            found[f"your own fit, {precision}, XLA {'off' if xla else 'on'}"] = (own_fit, mixed, not xla, False)
        if rows != "best" or not gpu:
            found[f"PyTorch, {precision}"] = (torch_steps, mixed, None)
    if rows == "all":
        found["PyTorch, torch.compile"] = (torch_steps, usual, "default")
    if gpu:
        found["PyTorch, torch.compile, CUDA graphs"] = (torch_steps, usual, "reduce-overhead")
    return found


def compare(depth: int, batch: int | None, rows: str, rounds: int) -> dict[str, float]:
    """Print each contestant's row, and give its images per second."""
    with Contestant() as probe:
        runtime, rates = probe.call(machine, rows == "all")
    gpu, chosen = runtime.device != "CPU", entries(runtime, rows)
    batch = batch or (128 if depth == 20 else 256 if gpu else 16)
    shape, steps = (batch, *[32 if depth == 20 else 224] * 2, 3), STEPS[depth, gpu]
    mixed = f", {rates[True] / 1e9:.0f} in mixed precision" if True in rates else ""
    print(f"ResNet-{depth}, batch {batch}. {runtime.describe()}")
    print(f"Matrix multiplication: {rates[False] / 1e9:.0f} GFLOP/s{mixed}", flush=True)
    with ExitStack() as stack:
        running, first = {}, {}
        for name, (make, *options) in chosen.items():
            contestant = stack.enter_context(Contestant(peer=make is torch_steps))
            try:
                first[name], running[name] = contestant.prepare(make, depth, shape, steps, *options), contestant
            except EOFError:
                print(f"{name} failed, and is left out")
        seconds = take_turns(running, rounds, 1)
        ours = next(iter(seconds.values()))
        for name, contestant in running.items():
            rate, bound = batch * steps / seconds[name], rates[chosen[name][1]] / (6 * MULTIPLY_ADDS[depth])
            print(
                f"{name:36} {rate:8.1f} images/s  {rate / bound:4.0%} of bound  ours x{seconds[name] / ours:.2f}  "
                f"compiling {first[name] - seconds[name]:5.1f} s  "
                f"peak {contestant.call(peak_gb, name.startswith('PyTorch'), gpu):.1f} GB",
                flush=True,
            )
    return {name: batch * steps / each for name, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", choices=(20, 50), default=[20, 50])
    parser.add_argument(
        "--rows", choices=("best", "usual", "all"), default="usual", help="best: ours and PyTorch's best"
    )
    parser.add_argument(
        "--batch", type=int, help="default: 128 for ResNet-20; for ResNet-50, 256 on a GPU and 16 on a CPU"
    )
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for depth in arguments.depths:
        compare(depth, arguments.batch, arguments.rows, arguments.rounds)


if __name__ == "__main__":
    main()
