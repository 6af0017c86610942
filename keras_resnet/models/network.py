"""The one builder: stem, stages and head."""

from collections.abc import Sequence

import keras
from keras import layers

from keras_resnet.config.architecture import Architecture
from keras_resnet.config.model import ModelRecord
from keras_resnet.errors import UserError
from keras_resnet.models.blocks import LAYOUT, BlockSpec, Tensor, block, conv, norm_relu
from keras_resnet.models.heads import Head
from keras_resnet.models.layers import RecordedRescaling
from keras_resnet.models.names import NORMALISE, stage_name
from keras_resnet.runtime.precision import policy_scope

# Keras walks a flat graph recursively. Deeper nets are chained from nested models of a few blocks each.
MAX_FLAT_BLOCKS = 60
NESTED_BLOCKS = 25


def build(
    record: ModelRecord,
    head: Head | None = None,
    *,
    inputs: tuple[int | None, ...] | keras.KerasTensor | None = None,
    precision: str = "float32",
    output_stride: int | None = None,
    name: str | None = None,
    watched: bool = False,
) -> keras.Model:
    """Build a functional model on pixels from 0 to 255. `inputs` is a tensor, or a shape other than the record's.

    `watched` is for a model that the user feeds: its `fit` stops on pixels that were divided by 255.
    """
    architecture, inputs = record.architecture, record.preprocessing.shape if inputs is None else inputs
    pixels = keras.Input(inputs, dtype="float32", name="images") if isinstance(inputs, tuple) else inputs
    with policy_scope(precision):
        x = _stem(_normalise(pixels, record, watched), architecture)
        specs, maps = block_specs(architecture, output_stride), []
        for stage in range(1, len(architecture.stages) + 1):
            x = _stage(x, architecture, [spec for spec in specs if spec.stage == stage])
            maps.append(x)
        if architecture.version == "v2":
            x = maps[-1] = norm_relu(x, "final")
        x = head(maps) if head else x
        # Made inside the scope, because Keras scales the loss only if the model's own policy is float16.
        sources = keras.utils.get_source_inputs(pixels)
        return keras.Model(sources[0] if len(sources) == 1 else sources, x, name=name or architecture.name)


def block_specs(architecture: Architecture, output_stride: int | None = None) -> list[BlockSpec]:
    stride_so_far = 1 if architecture.stem == "3x3" else 4
    possible = [stride_so_far * 2**halvings for halvings in range(len(architecture.stages))]
    if output_stride not in (None, *possible):
        raise UserError(f"output_stride must be one of {possible} for this network, not {output_stride!r}.")
    found: list[BlockSpec] = []
    dilation = 1
    for stage, blocks in enumerate(architecture.stages, 1):
        for number in range(1, blocks + 1):
            stride, before = (2 if stage > 1 and number == 1 else 1), dilation
            if stride_so_far == output_stride:
                stride, dilation = 1, dilation * stride
            stride_so_far *= stride
            skip_rate = architecture.stochastic_depth * (len(found) + 1) / sum(architecture.stages)
            found.append(BlockSpec(stage, number, stride, before, dilation, skip_rate))
    return found


def any_size(model: keras.Model) -> keras.Model:
    """The same layers behind an input of any height and width."""
    inputs = keras.Input((None, None, model.inputs[0].shape[-1]))
    return keras.models.clone_model(
        model, inputs, lambda layer: any_size(layer) if isinstance(layer, keras.Model) else layer
    )


def _normalise(x: Tensor, record: ModelRecord, watched: bool) -> Tensor:
    normalisation = record.normalisation
    if x.shape[-1] == 1 and len(normalisation.mean) == 3:
        x = layers.Concatenate(name="grey_to_colour", dtype="float32")([x, x, x])
    scale = [1 / deviation for deviation in normalisation.deviation]
    offset = [-mean * factor for mean, factor in zip(normalisation.mean, scale, strict=True)]
    # Nested, so that the factors stay on the last axis whatever Keras's global data format is.
    return RecordedRescaling([[scale]], [[offset]], record, watched=watched, name=NORMALISE, dtype="float32")(x)


def _stem(x: Tensor, architecture: Architecture) -> Tensor:
    width = architecture.stage_width(1)
    if architecture.stem == "3x3":
        return norm_relu(conv(x, width, 3, "stem_conv"), "stem")
    if architecture.stem == "deep":
        for number, stride in (1, 2), (2, 1):
            x = norm_relu(conv(x, max(1, width // 2), 3, f"stem_conv{number}", stride), "stem", number)
        x = conv(x, width, 3, "stem_conv")
    else:
        x = conv(x, width, 7, "stem_conv", stride=2)
    # After a ReLU, zero padding can't change a maximum.
    x = layers.ZeroPadding2D(1, name="stem_pool_pad", **LAYOUT)(norm_relu(x, "stem"))
    return layers.MaxPooling2D(3, 2, name="stem_pool", **LAYOUT)(x)


def _stage(x: Tensor, architecture: Architecture, specs: Sequence[BlockSpec]) -> Tensor:
    def chain(x: Tensor, part: Sequence[BlockSpec]) -> Tensor:
        for spec in part:
            x = block(x, architecture, spec)
        return x

    name = stage_name(specs[0].stage)
    if sum(architecture.stages) <= MAX_FLAT_BLOCKS:
        x = chain(x, specs)
    else:
        for number, start in enumerate(range(0, len(specs), NESTED_BLOCKS), 1):
            inner = keras.Input(x.shape[1:], dtype="float32", name=f"{name}_part{number}_in")
            outer = chain(inner, specs[start : start + NESTED_BLOCKS])
            x = keras.Model(inner, outer, name=f"{name}_part{number}")(x)
    return layers.Identity(name=name)(x)
