"""Time ResNet-20 and ResNet-50 training steps beside stock Keras layers and PyTorch, on whichever device is there.

python -m benchmarks.train_step [--depths 20 50] [--variants] [--batch N]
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
    from keras_resnet.config.runtime import Runtime

MULTIPLY_ADDS = {20: 40.55e6, 50: 3.858e9}


def machine(variants: bool) -> tuple["Runtime", dict[bool, float]]:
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


def keras_step(depth: int, shape: tuple[int, ...], mixed: bool, xla: bool, stock: bool) -> Callable[[], Any]:
    import keras

    import keras_resnet as kr
    from keras_resnet.models import blocks

    swapped = {"FusedBatchNormalization": keras.layers.BatchNormalization, "DirectConv2D": keras.layers.Conv2D}
    with mock.patch.dict(vars(blocks), swapped if stock else {}):
        model = kr.ResNet(depth, precision="mixed" if mixed else "float32")
    model.compile(keras.optimizers.SGD(0.01, 0.9), "sparse_categorical_crossentropy", jit_compile=xla)
    x, y = (
        keras.ops.convert_to_tensor(np.random.randint(n, size=s), "float32") for n, s in ((256, shape), (10, shape[0]))
    )
    return lambda: model.train_on_batch(x, y)


def torch_step(*arguments: Any) -> Callable[[], Any]:
    from benchmarks import peers

    return peers.step(*arguments)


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


def entries(runtime: "Runtime", variants: bool) -> dict[str, tuple[Any, ...]]:
    """Each contestant's step maker with its arguments. The first is the default of `train`."""
    usual, xla = runtime.precision != "float32", runtime.xla
    gpu, found = runtime.device != "CPU", dict[str, tuple[Any, ...]]()
    for mixed in (usual, not usual) if variants or (usual and not gpu) else (usual,):
        precision = "mixed" if mixed else "float32"
        found[f"keras-resnet, {precision}"] = (keras_step, mixed, xla, False)
        if variants and runtime.backend != "jax":
            found[f"keras-resnet, {precision}, XLA {'off' if xla else 'on'}"] = (keras_step, mixed, not xla, False)
        # On JAX our layers are the stock ones.
        if runtime.backend != "jax":
            found[f"stock Keras layers, {precision}"] = (keras_step, mixed, xla, True)
        found[f"PyTorch, {precision}"] = (torch_step, mixed, None)
    if variants or gpu:
        found["PyTorch, torch.compile"] = (torch_step, usual, "default")
    if gpu:
        found["PyTorch, compiled to CUDA graphs"] = (torch_step, usual, "reduce-overhead")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", choices=(20, 50), default=[20, 50])
    parser.add_argument("--variants", action="store_true", help="also the other precision, XLA and torch.compile")
    parser.add_argument(
        "--batch", type=int, help="default: 128 for ResNet-20; for ResNet-50, 256 on a GPU and 16 on a CPU"
    )
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with Contestant() as probe:
        runtime, rates = probe.call(machine, arguments.variants)
    gpu = runtime.device != "CPU"
    print(runtime.describe())
    mixed = f", {rates[True] / 1e9:.0f} in mixed precision" if True in rates else ""
    print(f"Matrix multiplication: {rates[False] / 1e9:.0f} GFLOP/s{mixed}")
    for depth in arguments.depths:
        batch = arguments.batch or (128 if depth == 20 else 256 if gpu else 16)
        shape = (batch, *[32 if depth == 20 else 224] * 2, 3)
        print(f"\nResNet-{depth}, batch {batch}")
        with ExitStack() as stack:
            running, first, bounds = {}, {}, {}
            for name, (make, *options) in entries(runtime, arguments.variants).items():
                bounds[name] = rates[options[0]] / (6 * MULTIPLY_ADDS[depth])
                contestant = stack.enter_context(Contestant(peer=make is torch_step))
                try:
                    first[name], running[name] = contestant.prepare(make, depth, shape, *options), contestant
                except EOFError:
                    print(f"{name} failed, and is left out")
            seconds = take_turns(running, arguments.rounds, 2)
            ours = next(iter(seconds.values()))
            for name, contestant in running.items():
                print(
                    f"{name:34} {batch / seconds[name]:8.1f} images/s  "
                    f"{batch / seconds[name] / bounds[name]:4.0%} of bound  "
                    f"ours x{seconds[name] / ours:.2f}  first step {first[name]:5.1f} s  "
                    f"peak {contestant.call(peak_gb, name.startswith('PyTorch'), gpu):.1f} GB"
                )


if __name__ == "__main__":
    main()
