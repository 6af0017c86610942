"""The public builders, with the arguments of `keras.applications`."""

import os
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeGuard

import keras

from keras_resnet.config.architecture import NetworkOptions
from keras_resnet.errors import UserError
from keras_resnet.models.network import any_size, build, freeze_norms
from keras_resnet.models.precision import builder_precision


def ResNet(
    depth: int | Sequence[int] | None = None,
    *,
    include_top: bool = True,
    weights: str | os.PathLike[str] | None = None,
    input_tensor: Any = None,
    input_shape: Sequence[int | None] | None = None,
    pooling: str | None = None,
    classes: int | None = None,
    classifier_activation: Any = "softmax",
    name: str | None = None,
    precision: str | None = None,
    output_stride: int | None = None,
    frozen_batch_norm: bool = False,
    **network: Any,
) -> keras.Model:
    """Build a residual network that takes pixels from 0 to 255 and gives float32 probabilities.

    Args:
        depth: 18, 34, 50, 101, 152, any 6n+2, or a list with the number of blocks in each stage.
        weights: None, "imagenet", a hub name, a safetensors file or a run folder.
        classes: by default the weights' own, else 1000 for four-stage and 10 for three-stage nets.
            Another number than the weights' own gives a new head.
        precision: "float32", "mixed", "mixed_bfloat16" or "mixed_float16". By default Keras's global
            policy if one is set, else mixed on a GPU and float32 on a CPU.
        output_stride: stop shrinking the feature maps at this stride, and dilate instead.
        frozen_batch_norm: keep batch norm's weights and statistics fixed during training.
        **network: `shortcut`, `version`, `family`, `width` and the other settings in docs/networks.md.

    The other arguments are those of `keras.applications`.
    """
    options = NetworkOptions.of({"stages" if isinstance(depth, list | tuple) else "depth": depth, **network})
    if pooling not in (None, "avg", "max"):
        raise UserError(f"pooling must be None, 'avg' or 'max', not {pooling!r}.")
    if classes is not None and classes < 1:
        raise UserError(f"classes must be 1 or more, not {classes}.")
    if include_top and classes == 1 and classifier_activation == "softmax":
        raise UserError("A softmax over one class is always 1. Use classes=2, or classifier_activation='sigmoid'.")
    given_shape = input_shape if input_tensor is None else input_tensor.shape[1:]
    shape = None if given_shape is None else tuple(given_shape)
    if shape is not None and (len(shape) != 3 or shape[2] not in (1, 3)):
        raise UserError(f"The input shape must be (height, width, 1 or 3), not {shape}.")

    loaded = None
    if not _is_pretrained(weights):
        architecture = options.architecture(max(shape[:2]) if shape and all(shape[:2]) else None)  # type: ignore[type-var]
        default_shape = (architecture.usual_side, architecture.usual_side, 3)
    else:
        from keras_resnet.pretrained.sources import weights_for

        loaded = weights_for(weights, options)
        architecture, default_shape = loaded.architecture, loaded.preprocessing.shape
        classes = classes or len(loaded.class_names)
    classes = classes or (1000 if architecture.family == "imagenet" else 10)
    shape = shape or (default_shape if include_top else (None, None, default_shape[2]))
    own_head = loaded is not None and include_top and classes == len(loaded.class_names)

    if input_tensor is not None and not keras.backend.is_keras_tensor(input_tensor):
        input_tensor = keras.Input(tensor=input_tensor, shape=shape)
    model = build(
        architecture,
        shape if input_tensor is None else input_tensor,
        classes if include_top else None,
        normalisation=loaded.normalisation if loaded else None,
        precision=builder_precision(precision),
        pooling="avg" if include_top else pooling,
        activation=classifier_activation,
        output_stride=output_stride,
        name=name,
        record=loaded.record(head=own_head) if loaded else None,
    )
    # Only our own layers: those that made `input_tensor` belong to the user.
    own = model if input_tensor is None else keras.Model(input_tensor, model.output)
    if loaded:
        loaded.load_into(own, head=own_head)
    if frozen_batch_norm:
        freeze_norms(own)
    return model


ResNet18 = partial(ResNet, 18)
ResNet34 = partial(ResNet, 34)
ResNet50 = partial(ResNet, 50)
ResNet101 = partial(ResNet, 101)
ResNet152 = partial(ResNet, 152)


def Backbone(depth: int | Sequence[int] | None = None, **arguments: Any) -> keras.Model:
    """Each stage's feature map by name, at any input size. Batch norm is frozen if the weights are pretrained.

    It takes the arguments of `ResNet`, of which `output_stride` and `frozen_batch_norm` matter most here.
    """
    arguments.setdefault("frozen_batch_norm", _is_pretrained(arguments.get("weights")))
    model = ResNet(depth, include_top=False, **arguments)
    maps = _stage_maps(model)
    # In v2 the last stage has its own closing activation.
    return keras.Model(model.input, maps | {max(maps): model.output}, name=f"{model.name}_backbone")


def detection_split(model: keras.Model) -> tuple[keras.Model, keras.Model]:
    """Cut a model as the paper does for Faster R-CNN. Both parts share its weights.

    The first takes whole images of any size, up to the last stage. The second takes one region's feature map,
    such as 14x14, through the last stage and the head.
    """
    stages = list(_stage_maps(model).values())
    if len(stages) < 2:
        raise UserError("detection_split needs a model from kr.ResNet with two stages or more.")
    shared = any_size(keras.Model(model.input, stages[-2], name=f"{model.name}_shared"))
    return shared, any_size(keras.Model(stages[-2], model.output, name=f"{model.name}_per_region"))


def _is_pretrained(weights: str | os.PathLike[str] | None) -> TypeGuard[str | os.PathLike[str]]:
    return weights is not None and str(weights).lower() != "none"


def _stage_maps(model: keras.Model) -> dict[str, Any]:
    return {layer.name: layer.output for layer in model.layers if re.fullmatch(r"stage\d+", layer.name)}
