"""The public builders, with the arguments of `keras.applications`."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeGuard, Unpack

import keras

from keras_resnet.config.architecture import NetworkOptions
from keras_resnet.config.arguments import VariantArguments
from keras_resnet.config.defaults import DEPTH
from keras_resnet.config.model import ClassNames, ModelInterface, ModelRecord
from keras_resnet.config.preprocessing import IMAGENET, IMAGENET_GREY, Preprocessing
from keras_resnet.config.recipe import DETECTION
from keras_resnet.errors import UserError
from keras_resnet.models.backbone import Stages
from keras_resnet.models.guards import kernel_sample
from keras_resnet.models.heads import dense_head, pooling_head
from keras_resnet.models.layers import DirectConv2D
from keras_resnet.models.names import NORMALISE
from keras_resnet.models.network import any_size, build
from keras_resnet.runtime.precision import builder_precision, policy_scope
from keras_resnet.runtime.private import runs_eagerly
from keras_resnet.tasks import TASKS, ImageLevel, require, task_of
from keras_resnet.tasks.detect import Detect

Depth = int | Sequence[int] | None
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
    **variant: Unpack[VariantArguments],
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
        classifier_activation: None gives logits. The default gives a run's own classifier its task's activation.
        name: the model's name.
        precision: "float32", "mixed", "mixed_bfloat16" or "mixed_float16". By default Keras's global
            policy if one is set, else bfloat16 on a GPU that has it, else float32. On a T4 or V100, "mixed" is
            float16: compile a model of your own around this one with `kr.loss_scaled(optimizer)`.
        output_stride: stop shrinking the feature maps at this stride, and dilate instead.
        frozen_batch_norm: keep batch norm's weights and statistics fixed, also after `model.trainable = True`.
        **variant: `shortcut`, `version`, `family`, `width` and the other settings in docs/networks.md.
    """
    options = NetworkOptions.of({"stages" if isinstance(depth, list | tuple) else "depth": depth, **variant})
    if pooling not in (None, "avg", "max"):
        raise UserError(f"pooling must be None, 'avg' or 'max', not {pooling!r}.")
    if class_names is not None:
        classes = _count_of(class_names, classes, include_top)
    of_data = ClassNames.interface_of(class_names)
    if of_data and of_data.task == Detect.name:
        raise UserError("These class names are of data with boxes. Build its model with kr.Detector.")
    if classes is not None and classes < 1:
        raise UserError(f"classes must be 1 or more, not {classes}.")
    if include_top and classes == 1 and classifier_activation == "softmax":
        raise UserError("A softmax over one class is always 1. Use classes=2, or classifier_activation='sigmoid'.")
    given_shape = input_shape if input_tensor is None else input_tensor.shape[1:]
    shape = (of_data.preprocessing.shape if of_data else None) if given_shape is None else tuple(given_shape)
    if shape is not None and (len(shape) != 3 or not shape[2] or shape[2] < 1):
        raise UserError(f"The input shape must be (height, width, channels), not {shape}.")
    if shape and shape[0] in (1, 3) and shape[1] == shape[2] and shape[2] not in (1, 3):
        raise UserError(f"The input shape must be (height, width, channels), and {shape} has its channels first.")

    loaded = None
    if _is_pretrained(weights):
        from keras_resnet.models.pretrained.sources import weights_for
        from keras_resnet.models.pretrained.surgery import with_channels

        loaded = weights_for(weights, options)
        loaded = with_channels(loaded, shape[2]) if shape and shape[2] else loaded
    record = loaded.record if loaded else _new_record(options, shape)
    classes = classes or len(record.class_names) or (1000 if record.architecture.family == "imagenet" else 10)
    own_classifier = include_top and classes == len(record.class_names) and record.task != Detect.name
    if class_names is not None:
        interface = of_data or _plain_interface(record, class_names, shape, classifier_activation)
        own_classifier = interface.class_names == record.class_names and (not of_data or of_data.task == record.task)
        if not own_classifier:
            record = record.with_new_classifier(interface, pretrained=loaded is not None)
        elif of_data:
            record = record.fitted_to(of_data).replace(thresholds=record.thresholds)
    elif not own_classifier:
        record = record.without_classifier()
    if record.class_names and classifier_activation == "softmax":
        classifier_activation = require(task_of(record), ImageLevel, "kr.ResNet").activation
    shape = shape or (record.preprocessing.shape if include_top else (None, None, record.preprocessing.channels))
    head = pooling_head(pooling) if pooling else None

    if input_tensor is not None and not keras.backend.is_keras_tensor(input_tensor):
        input_tensor = keras.Input(tensor=input_tensor, shape=shape)
    model = build(
        record,
        dense_head(record, classes, classifier_activation) if include_top else head,
        inputs=shape if input_tensor is None else input_tensor,
        precision=builder_precision(precision),
        output_stride=output_stride,
        name=name,
        watched=True,
    )
    # Only our own layers: those that made `input_tensor` belong to the user.
    own = model if input_tensor is None else keras.Model(input_tensor, model.output)
    own.get_layer(NORMALISE).names_are_given = class_names is not None and not of_data
    if loaded:
        loaded.load_into(own, head=own_classifier)
    if weights is NOT_GIVEN and runs_eagerly():
        # Freezing that reaches the last stage leaves too little to learn from random weights.
        first = next(layer for layer in Stages(own)[-1].layers if isinstance(layer, DirectConv2D))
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
    **variant: Unpack[VariantArguments],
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
    **variant: Unpack[VariantArguments],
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
    from keras_resnet.models.pretrained.sources import weights_for

    _count_of(class_names, None, include_top=True)
    interface = ClassNames.interface_of(class_names)
    if interface and interface.task != Detect.name:
        raise UserError("These class names are of data that has no boxes. Build a classifier for it with kr.ResNet.")
    if input_shape:
        sides = dict(zip(("height", "width", "channels"), input_shape, strict=False))
        preprocessing = (
            interface.preprocessing.replace(**sides) if interface else Preprocessing.of(sides | {"pad": True})
        )
    elif interface:
        preprocessing = interface.preprocessing
    else:
        raise UserError("A detector needs its input's size. Give input_shape, or the class_names of kr.dataset.")
    if depth is None and "stages" not in variant and (weights == "imagenet" or not _is_pretrained(weights)):
        depth = DEPTH["imagenet"]
    options = NetworkOptions.of({"stages" if isinstance(depth, list | tuple) else "depth": depth, **variant})
    loaded = weights_for(weights, options, Detect.defaults.better_weights) if _is_pretrained(weights) else None
    record = loaded.record if loaded else _new_record(options, preprocessing.shape)
    interface = (interface or ModelInterface(task=Detect.name, preprocessing=preprocessing)).replace(
        class_names=tuple(map(str, class_names)), preprocessing=preprocessing
    )
    same = (record.task, record.class_names) == (interface.task, interface.class_names)
    record = (
        record.fitted_to(interface).replace(thresholds=record.thresholds)
        if same
        else record.with_new_classifier(interface, pretrained=False)
    )
    model = build(record, task_of(record).head(record), precision=builder_precision(precision), name=name, watched=True)
    if loaded:
        loaded.load_into(model, head=same)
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


def _new_record(options: NetworkOptions, shape: tuple[Any, ...] | None) -> ModelRecord:
    sized = shape is not None and all(shape[:2])
    architecture = options.architecture(max(shape[:2]) if shape and sized else None)
    height, width = shape[:2] if shape and sized else [architecture.usual_side] * 2
    preprocessing = Preprocessing(height=height, width=width, channels=shape[2] if shape else 3)
    normalisation = IMAGENET if preprocessing.channels == 3 else IMAGENET_GREY.for_channels(preprocessing.channels)
    return ModelRecord(architecture=architecture, preprocessing=preprocessing, normalisation=normalisation)


def _count_of(class_names: Sequence[str], classes: int | None, include_top: bool) -> int:
    if not include_top:
        raise UserError("class_names name the classifier's outputs, and include_top=False leaves it out.")
    if isinstance(class_names, str) or not 0 < len(set(map(str, class_names))) == len(class_names):
        raise UserError("class_names must be a list with a different name for each class.")
    if classes not in (None, len(class_names)):
        raise UserError(f"classes is {classes}, and class_names has {len(class_names)} names. Give only the names.")
    return len(class_names)


def _plain_interface(
    record: ModelRecord, class_names: Sequence[str], shape: tuple[Any, ...] | None, activation: Any
) -> ModelInterface:
    """The user's own pipeline is taken to be `keras.utils.image_dataset_from_directory`, as an export takes it."""
    usual = record.preprocessing.shape
    height, width, channels = (size or own for size, own in zip(shape or usual, usual, strict=True))
    name = getattr(activation, "__name__", activation)
    return ModelInterface(
        task=next((task.name for task in TASKS.values() if getattr(task, "activation", "") == name), "classify"),
        class_names=tuple(map(str, class_names)),
        preprocessing=Preprocessing(height=height, width=width, channels=channels, antialias=False, jpeg_dct="fast"),
    )


def _is_pretrained(weights: object) -> TypeGuard[str | os.PathLike[str] | keras.Model]:
    return weights is not None and str(weights).lower() != "none"
