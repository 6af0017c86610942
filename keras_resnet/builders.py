"""The public builders, with the arguments of `keras.applications`."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeGuard

import keras

from keras_resnet.config.architecture import NetworkOptions
from keras_resnet.config.model import ClassNames, ModelInterface, ModelRecord
from keras_resnet.config.preprocessing import IMAGENET, IMAGENET_GREY, Preprocessing
from keras_resnet.config.recipe import DETECTION
from keras_resnet.config.settings import DEPTH
from keras_resnet.config.sketch import joined
from keras_resnet.errors import UserError
from keras_resnet.models.backbone import Stages
from keras_resnet.models.heads import Head, dense_head, pooling_head
from keras_resnet.models.names import NORMALISE
from keras_resnet.models.network import any_size, build
from keras_resnet.models.own_fit import kernel_sample
from keras_resnet.models.pretrained.weights import Weights, with_channels
from keras_resnet.runtime.precision import builder_precision, policy_scope
from keras_resnet.runtime.private import runs_eagerly
from keras_resnet.tasks import Classify, Detect, ImageLevel, MultiLabel, require, task_of

Depth = int | Sequence[int] | None
Shape = tuple[Any, ...] | None
Arguments = ParamSpec("Arguments")


class _NotGiven(str):
    """No weights, where `keras.applications` would load ImageNet's. `weights=None` means the same in both."""


NOT_GIVEN = _NotGiven("none")


def ResNet(
    depth: Depth = None,
    *,
    include_top: bool = True,
    weights: str | os.PathLike[str] | keras.Model | None = NOT_GIVEN,
    input_tensor: keras.KerasTensor | None = None,
    input_shape: Sequence[int | None] | None = None,
    pooling: Literal["avg", "max"] | None = None,
    classes: int | None = None,
    class_names: Sequence[str] | None = None,
    classifier_activation: str | Callable[[Any], Any] | None = "softmax",
    name: str | None = None,
    precision: str | None = None,
    output_stride: int | None = None,
    frozen_batch_norm: bool = False,
    **variant: Any,
) -> keras.Model:
    """Build a residual network that takes pixels from 0 to 255 and gives float32 probabilities.

    Args:
        depth: 18, 34, 50, 101, 152, any 6n+2, or a list with the number of blocks in each stage.
        include_top: end in global average pooling and a classifier.
        weights: None, "imagenet", a hub name, a safetensors file, a run folder, or a Keras model or .keras file
            that holds one of these networks. Unlike in `keras.applications`, the default is random weights.
        input_tensor: a Keras tensor to build on, in place of a new input.
        input_shape: (height, width, channels), with any number of channels. By default the weights' own, or any size
            without the top.
        pooling: "avg" or "max" pools the last feature map where there is no top.
        classes: by default the weights' own, else 1000 for four-stage and 10 for three-stage nets.
            Another number than the weights' own gives a new classifier.
        class_names: name the classifier's outputs, in place of `classes`. Other names than the weights' own give a new
            classifier, which on pretrained weights is that of `train`. `kr.dataset(...).class_names` also bring
            the data's task, input size and preprocessing.
        classifier_activation: None gives logits. By default, a run's own classifier and `data.class_names` get
            their task's activation. A model of numbers always answers in the data's units.
        name: the model's name.
        precision: "float32", "mixed", "mixed_bfloat16" or "mixed_float16". By default Keras's global
            policy if one is set, else bfloat16 on a GPU that has it, else float32. On a T4 or V100, "mixed" is
            float16: compile a model of your own around this one with `kr.loss_scaled(optimizer)`.
        output_stride: stop shrinking the feature maps at this stride, and dilate instead.
        frozen_batch_norm: keep batch norm's weights and statistics fixed, also after `model.trainable = True`.
        **variant: `shortcut`, `version`, `family`, `width` and the other settings in docs/networks.md.
    """
    if pooling not in (None, "avg", "max"):
        raise UserError(f"pooling must be None, 'avg' or 'max', not {pooling!r}.")
    _check_classes(class_names, classes, include_top)
    of_data = ClassNames.interface_of(class_names)
    if of_data and of_data.task == Detect.name:
        raise UserError("These class names are of data with boxes. Build its model with kr.Detector.")
    shape = _input_shape(input_shape if input_tensor is None else input_tensor.shape[1:], of_data)
    start = _starting_weights(depth, variant, weights, shape)

    record = start.record
    if class_names is not None:
        interface = of_data or _plain_interface(record, class_names, shape, classifier_activation)
        record, keeps_head = _fitted_to(record, interface, transfer_head=bool(start.source))
    else:
        own_classes = len(record.class_names) if isinstance(task_of(record), ImageLevel) else 0
        classes = classes or own_classes or (1000 if record.architecture.family == "imagenet" else 10)
        keeps_head = include_top and classes == own_classes
        record = record if keeps_head else record.without_classifier()
    if include_top:
        units = classes or len(record.class_names)
        head: Head | None = dense_head(record, units, _activation(record, units, classifier_activation))
    else:
        head = pooling_head(pooling) if pooling else None

    shape = shape or (record.preprocessing.shape if include_top else (None, None, record.preprocessing.channels))
    if input_tensor is not None and not keras.backend.is_keras_tensor(input_tensor):
        input_tensor = keras.Input(tensor=input_tensor, shape=shape)
    model = build(
        record,
        head,
        inputs=shape if input_tensor is None else input_tensor,
        precision=builder_precision(precision),
        output_stride=output_stride,
        name=name,
        watched=True,
    )
    # Only our own layers: those that made `input_tensor` belong to the user.
    own = model if input_tensor is None else keras.Model(input_tensor, model.output)
    own.get_layer(NORMALISE).names_are_given = class_names is not None and not of_data
    if start.source:
        start.load_into(own, head=keeps_head)
    if weights is NOT_GIVEN and runs_eagerly():
        # Freezing that reaches the last stage leaves too little to learn from random weights.
        first = next(layer for layer in Stages(own)[-1].layers if isinstance(layer, keras.layers.Conv2D))
        first.random_start = kernel_sample(first)
    if frozen_batch_norm:
        Stages(own).freeze_batch_norm()
    return model


def _at_depth(
    builder: Callable[Concatenate[Depth, Arguments], keras.Model], depth: int
) -> Callable[Arguments, keras.Model]:
    def fixed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> keras.Model:
        return builder(depth, *args, **kwargs)

    signature, lines = inspect.signature(builder), (builder.__doc__ or "").splitlines()
    fixed.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])  # type: ignore[attr-defined]
    fixed.__name__ = fixed.__qualname__ = f"ResNet{depth}"
    text = "\n".join(line for line in lines if not line.lstrip().startswith("depth:"))
    fixed.__doc__ = text.replace("a residual network that", f"ResNet-{depth} of He et al. 2015. It")
    return fixed


ResNet18 = _at_depth(ResNet, 18)
"""Build ResNet-18, with the arguments of `ResNet` other than `depth`."""
ResNet34 = _at_depth(ResNet, 34)
"""Build ResNet-34, with the arguments of `ResNet` other than `depth`."""
ResNet50 = _at_depth(ResNet, 50)
"""Build ResNet-50, with the arguments of `ResNet` other than `depth`."""
ResNet101 = _at_depth(ResNet, 101)
"""Build ResNet-101, with the arguments of `ResNet` other than `depth`."""
ResNet152 = _at_depth(ResNet, 152)
"""Build ResNet-152, with the arguments of `ResNet` other than `depth`."""


def Backbone(
    depth: Depth = None,
    *,
    weights: str | os.PathLike[str] | keras.Model | None = NOT_GIVEN,
    input_tensor: keras.KerasTensor | None = None,
    input_shape: Sequence[int | None] | None = None,
    name: str | None = None,
    precision: str | None = None,
    output_stride: int | None = None,
    frozen_batch_norm: bool | None = None,
    **variant: Any,
) -> keras.Model:
    """Build a network that gives each stage's feature map by name, from "stage1" on, at any input size.

    The arguments are those of `ResNet`. By default, batch norm is frozen if the weights are pretrained.
    """
    model = ResNet(
        depth,
        include_top=False,
        weights=weights,
        input_tensor=input_tensor,
        input_shape=input_shape,
        name=name,
        precision=precision,
        output_stride=output_stride,
        frozen_batch_norm=_is_pretrained(weights) if frozen_batch_norm is None else frozen_batch_norm,
        **variant,
    )
    stages = Stages(model)
    # In v2 the last stage has its own closing activation.
    outputs = stages.outputs | {stages[-1].name: model.output}
    # Keras scales the loss only if the model's own policy is float16.
    with policy_scope(model.dtype_policy.name):
        return keras.Model(model.input, outputs, name=f"{model.name}_backbone")


def Detector(
    depth: Depth = None,
    *,
    class_names: Sequence[str],
    weights: str | os.PathLike[str] | keras.Model | None = "imagenet",
    input_shape: Sequence[int] | None = None,
    name: str | None = None,
    precision: str | None = None,
    **variant: Any,
) -> keras.Model:
    """Build a detector: a feature pyramid and an anchor-free head on a residual network. Train it with `DetectionLoss`.

    For each cell it gives a box's left, top, right and bottom and the cell's x and y, as fractions of the input, and
    then each class's probability. `kr.load(model).predict(photos, labels=True)` gives boxes in pixels.

    Args:
        depth: as for `ResNet`. By default 18, or the weights' own.
        class_names: those of `kr.dataset` also bring the input's size.
        weights: as for `ResNet`. With pretrained ones, the stem, the first stage and batch norm are frozen.
        input_shape: (height, width, channels). Pictures keep their aspect in it, between grey bars.
        name: the model's name.
        precision: as for `ResNet`.
        **variant: as for `ResNet`.
    """
    _check_classes(class_names, None, include_top=True)
    interface = ClassNames.interface_of(class_names)
    if interface and interface.task != Detect.name:
        raise UserError("These class names are of data that has no boxes. Build a classifier for it with kr.ResNet.")
    sides = dict(zip(("height", "width", "channels"), input_shape or (), strict=False))
    if interface:
        interface = interface.replace(preprocessing=interface.preprocessing.replace(**sides))
    elif sides:
        names, preprocessing = tuple(map(str, class_names)), Preprocessing.of(sides | {"pad": True})
        interface = ModelInterface(task=Detect.name, class_names=names, preprocessing=preprocessing)
    else:
        raise UserError("A detector needs its input's size. Give input_shape, or the class_names of kr.dataset.")
    if depth is None and "stages" not in variant and (weights == "imagenet" or not _is_pretrained(weights)):
        depth = DEPTH["imagenet"]
    start = _starting_weights(depth, variant, weights, interface.preprocessing.shape, Detect.defaults.better_weights)
    record, keeps_head = _fitted_to(start.record, interface, transfer_head=False)
    model = build(record, task_of(record).head(record), precision=builder_precision(precision), name=name, watched=True)
    if start.source:
        start.load_into(model, head=keeps_head)
        Stages(model).freeze_batch_norm()
        Stages(model).train_from(DETECTION[0].first_stage)
    return model


def detection_split(model: keras.Model) -> tuple[keras.Model, keras.Model]:
    """Cut a model as the paper does for Faster R-CNN. Both parts share its weights.

    The first takes whole images of any size, up to the last stage. The second takes one region's feature map,
    such as 14x14, through the last stage and the head.
    """
    maps = list(Stages(model).outputs.values())
    if len(maps) < 2:
        raise UserError("detection_split needs a model from kr.ResNet with two stages or more.")
    with policy_scope(model.dtype_policy.name):
        shared = any_size(keras.Model(model.input, maps[-2], name=f"{model.name}_shared"))
        return shared, any_size(keras.Model(maps[-2], model.output, name=f"{model.name}_per_region"))


def _check_classes(class_names: Sequence[str] | None, classes: int | None, include_top: bool) -> None:
    if classes is not None and classes < 1:
        raise UserError(f"classes must be 1 or more, not {classes}.")
    if class_names is None:
        return
    if not include_top:
        raise UserError("class_names name the classifier's outputs, and include_top=False leaves it out.")
    if isinstance(class_names, str) or not 0 < len(set(map(str, class_names))) == len(class_names):
        raise UserError("class_names must be a list with a different name for each class.")
    if classes not in (None, len(class_names)):
        raise UserError(f"classes is {classes}, and class_names has {len(class_names)} names. Give only the names.")


def _input_shape(given: Sequence[Any] | None, of_data: ModelInterface | None) -> Shape:
    if given is None:
        return of_data.preprocessing.shape if of_data else None
    shape = tuple(given)
    if len(shape) != 3 or not shape[2] or shape[2] < 1:
        raise UserError(f"The input shape must be (height, width, channels), not {shape}.")
    if shape[0] in (1, 3) and shape[1] == shape[2] and shape[2] not in (1, 3):
        raise UserError(f"The input shape must be (height, width, channels), and {shape} has its channels first.")
    return shape


def _starting_weights(
    depth: Depth, variant: dict[str, Any], weights: object, shape: Shape, better: Mapping[str, str] | None = None
) -> Weights:
    options = NetworkOptions.of({"stages" if isinstance(depth, list | tuple) else "depth": depth, **variant})
    if _is_pretrained(weights):
        # The hub's client is slow to import.
        from keras_resnet.models.pretrained.sources import weights_for

        loaded = weights_for(weights, options, better)
        return with_channels(loaded, shape[2]) if shape else loaded
    sides = shape[:2] if shape and all(shape[:2]) else None
    architecture = options.architecture(max(sides) if sides else None)
    height, width = sides or [architecture.usual_side] * 2
    preprocessing = Preprocessing(height=height, width=width, channels=shape[2] if shape else 3)
    normalisation = IMAGENET if preprocessing.channels == 3 else IMAGENET_GREY.for_channels(preprocessing.channels)
    return Weights(ModelRecord(architecture=architecture, preprocessing=preprocessing, normalisation=normalisation))


def _plain_interface(record: ModelRecord, class_names: Sequence[str], shape: Shape, activation: Any) -> ModelInterface:
    """The user's own pipeline is taken to be `keras.utils.image_dataset_from_directory`, as an export takes it."""
    names, usual = tuple(map(str, class_names)), record.preprocessing.shape
    if names == record.class_names and isinstance(task_of(record), ImageLevel):
        return record.interface.replace(trained_on=())
    height, width, channels = (size or own for size, own in zip(shape or usual, usual, strict=True))
    return ModelInterface(
        task=(MultiLabel if getattr(activation, "__name__", activation) == "sigmoid" else Classify).name,
        class_names=names,
        preprocessing=Preprocessing(height=height, width=width, channels=channels, antialias=False, jpeg_dct="fast"),
    )


def _fitted_to(record: ModelRecord, data: ModelInterface, *, transfer_head: bool) -> tuple[ModelRecord, bool]:
    """The record for this data, and whether the weights' head is kept. It keeps all that was fitted with it."""
    if (record.task, record.class_names) != (data.task, data.class_names):
        return record.with_new_classifier(data, pretrained=transfer_head), False
    return record.replace(preprocessing=data.preprocessing, trained_on=joined(record.trained_on, data.trained_on)), True


def _activation(record: ModelRecord, units: int, asked: Any) -> Any:
    """The default, "softmax", stands for the task's own. A layer that brings numbers to their units always applies."""
    own = require(task_of(record), ImageLevel, "kr.ResNet").activation
    if isinstance(own, keras.Layer) and asked not in ("softmax", "linear", None):
        raise UserError("This model gives numbers, not classes. Leave out classifier_activation, or give other names.")
    activation = own if asked == "softmax" or isinstance(own, keras.Layer) else asked
    if units == 1 and activation == "softmax":
        raise UserError("A softmax over one class is always 1. Use classes=2, or classifier_activation='sigmoid'.")
    return activation


def _is_pretrained(weights: object) -> TypeGuard[str | os.PathLike[str] | keras.Model]:
    return weights is not None and str(weights).lower() != "none"
