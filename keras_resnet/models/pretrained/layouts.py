"""PyTorch tensor names and layouts, as timm and transformers store them, turned into ours."""

import itertools
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from keras_resnet.config.architecture import Architecture
from keras_resnet.errors import UserError
from keras_resnet.models.names import layer_name
from keras_resnet.models.pretrained.weights import Tensors

_BLOCK = r"encoder\.stages\.(\d+)\.layers\.(\d+)"
_KIND = {"convolution": "conv", "normalization": "bn", "0": "conv", "1": "bn"}
_DEEP_STEM = {"0": "stem_conv1", "1": "stem_bn1", "3": "stem_conv2", "4": "stem_bn2", "6": "stem_conv"}
_GATE = {"1": "se_reduce", "2": "se_expand"}
# A module's name, and our layer's name from the groups that match. timm counts stages from 1, transformers from 0.
_MODULES: list[tuple[str, Callable[..., str]]] = [
    (r"(conv|bn)1", lambda kind: f"stem_{kind}"),
    (r"conv1\.([01346])", _DEEP_STEM.__getitem__),
    (r"layer(\d+)\.(\d+)\.se\.fc([12])", lambda s, b, n: f"stage{s}_block{int(b) + 1}_{_GATE[n]}"),
    (r"layer(\d+)\.(\d+)\.(conv\d|bn\d)", lambda s, b, layer: f"stage{s}_block{int(b) + 1}_{layer}"),
    (r"layer(\d+)\.(\d+)\.downsample\.([01])", lambda s, b, k: f"stage{s}_block{int(b) + 1}_shortcut_{_KIND[k]}"),
    (r"embedder\.embedder\.(convolution|normalization)", lambda k: f"stem_{_KIND[k]}"),
    (
        _BLOCK + r"\.layer\.(\d)\.(convolution|normalization)",
        lambda s, b, n, k: f"stage{int(s) + 1}_block{int(b) + 1}_{_KIND[k]}{int(n) + 1}",
    ),
    (
        _BLOCK + r"\.shortcut\.(convolution|normalization)",
        lambda s, b, k: f"stage{int(s) + 1}_block{int(b) + 1}_shortcut_{_KIND[k]}",
    ),
    (r"fc|classifier\.1", lambda: "logits"),
]
_ORDER = ("weight", "bias", "running_mean", "running_var")


def convert(stored: dict[str, np.ndarray], source: str, version: str) -> tuple[Architecture, Tensors]:
    """The tensors show all of the architecture but its version, which is where a bottleneck has its stride."""
    # Shortcut D's pooling has no tensors, but it comes first, so the convolution and its batch norm are 1 and 2.
    pooled = any(".downsample.2." in key for key in stored)
    modules: dict[str, dict[str, np.ndarray]] = {}
    for key, tensor in stored.items():
        module, _, part = key.removeprefix("resnet.").rpartition(".")
        if part == "num_batches_tracked":
            continue
        if pooled:
            module = re.sub(r"(?<=downsample\.)\d$", lambda index: str(int(index[0]) - 1), module)
        names = [rename(*match.groups()) for pattern, rename in _MODULES if (match := re.fullmatch(pattern, module))]
        if not names or part not in _ORDER:
            raise UserError(f"{source} is not a ResNet that can be loaded: it has the tensor {key!r}.")
        if tensor.ndim == 4 and ".se." in module:
            # timm's gate has 1x1 convolutions where ours has dense layers.
            tensor = tensor.reshape(len(tensor), -1)
        tensor = tensor.astype(np.float32)
        modules.setdefault(names[0], {})[part] = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
    tensors = {name: [parts[part] for part in _ORDER if part in parts] for name, parts in modules.items()}
    chosen = {"family": "imagenet", "shortcut": "D" if pooled else "B", "version": version}
    return Architecture.of(chosen | _read_from_shapes(tensors, source)), tensors


def _read_from_shapes(tensors: Tensors, source: str) -> dict[str, Any]:
    def blocks_in(stage: int) -> int:
        return next(n for n in itertools.count() if layer_name((stage, n + 1), "conv1") not in tensors)

    def kernel(name: str, rank: int = 4) -> tuple[int, ...]:
        if name not in tensors or tensors[name][0].ndim != rank or not tensors[name][0].size:
            raise UserError(f"{source} is not a ResNet that can be loaded: it has no kernel for layer {name}.")
        return tensors[name][0].shape

    stages = list(itertools.takewhile(bool, map(blocks_in, itertools.count(1))))
    if not stages:
        raise UserError(f"{source} is not a ResNet that can be loaded: it has no stages.")
    first = partial(layer_name, (1, 1))
    width, stem = kernel("stem_conv")[-1], "deep" if "stem_conv1" in tensors else "7x7"
    found = {"stages": stages, "block": "basic", "stem": stem, "width": width / 64}
    if first("conv3") in tensors:
        *_, per_group, inner = kernel(first("conv2"))
        found |= {"block": "bottleneck", "groups": max(1, inner // per_group)}
        if (per_group, inner) != (width, width):
            found["group_width"] = per_group
    if first("se_reduce") in tensors:
        channels, reduced = kernel(first("se_reduce"), rank=2)
        found["squeeze_excite"] = reduced / channels
    return found
