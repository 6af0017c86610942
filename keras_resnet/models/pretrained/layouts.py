"""PyTorch tensor names and layouts, as timm and transformers store them, turned into ours."""

import itertools
import re
from collections.abc import Callable

import numpy as np

from keras_resnet.config.architecture import Architecture
from keras_resnet.errors import UserError
from keras_resnet.models.names import layer_name
from keras_resnet.models.pretrained.weights import Tensors

_BLOCK = r"encoder\.stages\.(\d+)\.layers\.(\d+)"
_KIND = {"convolution": "conv", "normalization": "bn", "0": "conv", "1": "bn"}
# A module's name, and our layer's name from the groups that match. timm counts stages from 1, transformers from 0.
_MODULES: list[tuple[str, Callable[..., str]]] = [
    (r"(conv|bn)1", lambda kind: f"stem_{kind}"),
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


def convert(stored: dict[str, np.ndarray], source: str) -> Tensors:
    modules: dict[str, dict[str, np.ndarray]] = {}
    for key, tensor in stored.items():
        module, _, part = key.removeprefix("resnet.").rpartition(".")
        if part == "num_batches_tracked":
            continue
        names = [rename(*match.groups()) for pattern, rename in _MODULES if (match := re.fullmatch(pattern, module))]
        if not names or part not in _ORDER:
            raise UserError(f"{source} is not a plain ResNet of timm or transformers: it has the tensor {key!r}.")
        tensor = tensor.astype(np.float32)
        modules.setdefault(names[0], {})[part] = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
    return {name: [parts[part] for part in _ORDER if part in parts] for name, parts in modules.items()}


def architecture_of(tensors: Tensors, version: str, source: str) -> Architecture:
    def blocks_in(stage: int) -> int:
        return next(n for n in itertools.count() if layer_name((stage, n + 1), "conv1") not in tensors)

    stages = list(itertools.takewhile(bool, map(blocks_in, itertools.count(1))))
    if not stages or "stem_conv" not in tensors:
        raise UserError(f"{source} is not a plain ResNet of timm or transformers: it has no stem or no stages.")
    values = {"family": "imagenet", "shortcut": "B", "stem": "7x7", "version": version}
    values["block"] = "bottleneck" if layer_name((1, 1), "conv3") in tensors else "basic"
    return Architecture.of({**values, "stages": stages, "width": tensors["stem_conv"][0].shape[-1] / 64})
