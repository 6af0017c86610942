"""A block is a branch plus a shortcut. Neither knows the other's kind."""

from dataclasses import dataclass
from typing import Any

import keras
from keras import layers

from keras_resnet.config.architecture import Architecture
from keras_resnet.models.layers import DirectConv2D, FusedBatchNormalization, ZeroPadShortcut
from keras_resnet.models.names import block_name

Tensor = Any
LAYOUT: dict[str, Any] = {"data_format": "channels_last"}
EPSILON = 1e-5


@dataclass(frozen=True)
class BlockSpec:
    """One block's place in the network."""

    stage: int
    number: int
    stride: int
    # Where a stride is traded for dilation, the convolutions after the strided one see the wider spacing.
    dilation_before: int = 1
    dilation: int = 1
    skip_rate: float = 0

    @property
    def name(self) -> str:
        return block_name((self.stage, self.number))


def conv(x: Tensor, channels: int, size: int, name: str, stride: int = 1, dilation: int = 1, **options: Any) -> Tensor:
    padding = "same"
    if stride > 1:
        # "same" pads one side only at stride 2; the paper's nets pad both.
        padding = "valid"
        if size > 1:
            x = layers.ZeroPadding2D(size // 2, name=f"{name}_pad", **LAYOUT)(x)
    options.setdefault("kernel_initializer", "he_normal")
    return DirectConv2D(
        channels, size, stride, padding, dilation_rate=dilation, use_bias=False, name=name, **LAYOUT, **options
    )(x)


def norm(x: Tensor, name: str, zero: bool = False) -> Tensor:
    # Keras's momentum of 0.99 lags so far that short runs evaluate badly.
    gamma = "zeros" if zero else "ones"
    return FusedBatchNormalization(momentum=0.9, epsilon=EPSILON, gamma_initializer=gamma, name=name)(x)


def norm_relu(x: Tensor, prefix: str, suffix: int | str = "") -> Tensor:
    return layers.ReLU(name=f"{prefix}_relu{suffix}")(norm(x, f"{prefix}_bn{suffix}"))


def block(x: Tensor, architecture: Architecture, spec: BlockSpec) -> Tensor:
    preactivated = architecture.version == "v2"
    # The stem has already activated the first block's input.
    active = norm_relu(x, spec.name, 0) if preactivated and (spec.stage, spec.number) != (1, 1) else x
    merged = _branch(active, architecture, spec)
    if architecture.shortcut != "none":
        shortcut = _shortcut(x, active, merged.shape[-1], architecture, spec)
        merged = _merge(merged, shortcut, architecture, spec.name)
    return (layers.Identity if preactivated else layers.ReLU)(name=f"{spec.name}_out")(merged)


def _branch(x: Tensor, architecture: Architecture, spec: BlockSpec) -> Tensor:
    width = architecture.stage_width(spec.stage)
    convs = [(width, 3)] * (1 if architecture.block == "single" else 2)
    strided = 1
    if architecture.block == "bottleneck":
        per_group = max(1, width // architecture.groups)
        if architecture.group_width:
            per_group = architecture.group_width * width // architecture.stage_width(1)
        inner = per_group * architecture.groups
        convs = [(inner, 1), (inner, 3), (4 * width, 1)]
        strided = 1 if architecture.version == "v1" else 2

    for number, (channels, size) in enumerate(convs, 1):
        last = number == len(convs)
        zero = last and architecture.zero_init
        x = conv(
            x,
            channels,
            size,
            f"{spec.name}_conv{number}",
            stride=spec.stride if number == strided else 1,
            dilation=1 if size == 1 else spec.dilation if number > strided else spec.dilation_before,
            groups=architecture.groups if size == 3 else 1,
            kernel_initializer="zeros" if zero and architecture.version == "v2" else "he_normal",
        )
        if not last:
            x = norm_relu(x, spec.name, number)
        elif architecture.version != "v2":
            x = norm(x, f"{spec.name}_bn{number}", zero)

    if architecture.squeeze_excite:
        x = _squeeze_excite(x, architecture.squeeze_excite, f"{spec.name}_se")
    if spec.skip_rate:
        x = layers.Dropout(spec.skip_rate, noise_shape=(None, 1, 1, 1), name=f"{spec.name}_skip")(x)
    return x


def _squeeze_excite(x: Tensor, ratio: float, name: str) -> Tensor:
    channels = x.shape[-1]
    gate = layers.GlobalAveragePooling2D(keepdims=True, name=f"{name}_pool", **LAYOUT)(x)
    gate = layers.Dense(max(1, round(channels * ratio)), activation="relu", name=f"{name}_reduce")(gate)
    gate = layers.Dense(channels, activation="sigmoid", name=f"{name}_expand")(gate)
    return layers.Multiply(name=f"{name}_scale")([x, gate])


def _shortcut(x: Tensor, active: Tensor, channels: int, architecture: Architecture, spec: BlockSpec) -> Tensor:
    name, stride = f"{spec.name}_shortcut", spec.stride
    if architecture.shortcut != "C" and stride == 1 and x.shape[-1] == channels:
        return x
    if architecture.shortcut == "A":
        return ZeroPadShortcut(channels, stride, name=name)(x)
    # Where dilation takes the stride's place, the projection still reads the averages that it was trained on.
    if architecture.shortcut == "D" and (stride > 1 or spec.dilation > spec.dilation_before):
        active = layers.AveragePooling2D(2, stride, padding="same", name=f"{name}_pool", **LAYOUT)(active)
        stride = 1
    projected = conv(active, channels, 1, f"{name}_conv", stride)
    return projected if architecture.version == "v2" else norm(projected, f"{name}_bn")


def _merge(branch: keras.KerasTensor, shortcut: Tensor, architecture: Architecture, name: str) -> Tensor:
    if architecture.shortcut_scale != 1:
        shortcut = layers.Rescaling(architecture.shortcut_scale, name=f"{name}_shortcut_scale")(shortcut)
    if architecture.merge == "add":
        return layers.Add(name=f"{name}_add")([branch, shortcut])
    # A 1x1 convolution brings the doubled channels back, so that stages keep their width.
    joined = layers.Concatenate(name=f"{name}_concat")([branch, shortcut])
    return norm(conv(joined, branch.shape[-1], 1, f"{name}_merge_conv"), f"{name}_merge_bn")
