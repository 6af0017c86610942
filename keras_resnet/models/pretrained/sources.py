"""Turn a `weights` argument into weights that fit the network asked for."""

import json
import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import keras

from keras_resnet.config.architecture import FOUR_STAGE, Architecture, NetworkOptions
from keras_resnet.config.model import ModelRecord
from keras_resnet.config.record import differences
from keras_resnet.errors import UserError
from keras_resnet.models.introspection import ends_in_own_classifier, is_detector, networks_in, record_of
from keras_resnet.models.names import LOGITS, PREDICTIONS
from keras_resnet.models.pretrained import hub
from keras_resnet.models.pretrained.weights import Weights, grown, tensors_of
from keras_resnet.runs import MODEL_FILE, Run, is_run
from keras_resnet.runtime.private import safe_mode

WeightsLike: TypeAlias = str | os.PathLike[str] | keras.Model

# What "imagenet" means: the first of these networks that the options allow.
IMAGENET_WEIGHTS = {
    **{f"timm/resnet{depth}.a1_in1k": NetworkOptions(depth=depth) for depth in FOUR_STAGE},
    **{f"timm/resnet{depth}d.ra2_in1k": NetworkOptions(depth=depth, shortcut="D", stem="deep") for depth in (34, 50)},
    "timm/resnext50_32x4d.a1h_in1k": NetworkOptions(depth=50, groups=32, group_width=4),
    "timm/wide_resnet50_2.racm_in1k": NetworkOptions(depth=50, group_width=128),
}
# These change how a network trains, and none of its weights.
TRAINING_ONLY = ("dropout", "stochastic_depth")


def has_imagenet_weights(options: NetworkOptions) -> bool:
    return not all(_imagenet_mismatches(options).values())


def imagenet_name(options: NetworkOptions) -> str:
    """The hub name that "imagenet" stands for, with these options."""
    found = _imagenet_mismatches(options)
    if not found:
        raise UserError(f"ImageNet weights exist for depths 18, 34, 50, 101 and 152, not {options.depth}.")
    nearest = min(found, key=lambda name: len(found[name]))
    _refuse(nearest, found[nearest])
    return nearest


def model_path(name: str | os.PathLike[str]) -> Path:
    """A run's own model file stands for the run, which also knows what it was trained on."""
    path = Path(name).expanduser()
    return path.parent if path.name == MODEL_FILE and is_run(path.parent) else path


def open_weights(name: WeightsLike) -> Weights:
    if isinstance(name, keras.Model):
        return weights_of(name, f"the model {name.name}")
    path = model_path(name)
    if is_keras_file(path):
        return weights_of(read_keras_file(path), str(path.resolve()))
    if is_run(path):
        run = Run.open(path)
        return Weights(run.record.model, str(run.folder.resolve()), tensors_of(run.load_model()))
    if path.suffix in (".h5", ".hdf5") and path.is_file():
        raise UserError(
            f"{path} doesn't record its network. Build the model as it was built before, also with the same `weights`, "
            "and call model.load_weights, or give a .keras file. The files of keras.applications don't load."
        )
    if path.is_file() or (path / hub.WEIGHTS_FILE).is_file():
        return hub.read_local(path)
    if path.exists():
        raise UserError(f"{path} is not a run, a search or an export, and holds no {hub.WEIGHTS_FILE}.")
    if isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w([\w.-]*\w)?", name) and not path.parent.is_dir():
        return hub.read_hub(name)
    raise UserError(
        f"There is no {path}. Give a run folder, a .keras or safetensors file, "
        "or a hub name such as timm/resnet18.a1_in1k."
    )


def weights_for(name: WeightsLike, options: NetworkOptions, better: Mapping[str, str] | None = None) -> Weights:
    """The weights, with the architecture that they and the options make together. `better` renames ImageNet's."""
    if str(name).lower() == "imagenet":
        name = (better or {}).get(usual := imagenet_name(options), usual)
    weights = open_weights(name)
    if isinstance(name, keras.Model) or is_run(path := model_path(name)) or is_keras_file(path):
        weights = grown(weights, _asked(options, weights.record.architecture).stages)
    _refuse(weights.source, _mismatches(options, weights.record.architecture))
    return weights.changed(architecture=_asked(options, weights.record.architecture))


def _imagenet_mismatches(options: NetworkOptions) -> dict[str, list[str]]:
    return {
        name: _mismatches(options, network.replace(version="v1.5").architecture())
        for name, network in IMAGENET_WEIGHTS.items()
        if network.depth == options.depth
    }


def _refuse(source: str | None, mismatches: list[str]) -> None:
    if mismatches:
        raise UserError(
            f"{source} doesn't fit this network: {'; '.join(mismatches)}. Change it, name other weights, or use none."
        )


def _asked(options: NetworkOptions, own: Architecture) -> Architecture:
    """The options, with the weights' own choice wherever the user made none."""
    inherited = dict(own)
    if options.depth not in (None, own.depth) or options.stages:
        for name in ("stages", "block") if own.family == "imagenet" else ("stages",):
            del inherited[name]
        if own.family == "imagenet" and options.depth not in FOUR_STAGE:
            del inherited["family"]
    return NetworkOptions.of(inherited | options.given(NetworkOptions)).architecture()


def _mismatches(options: NetworkOptions, own: Architecture) -> list[str]:
    asked = _asked(options, own)
    before, after = (
        {"depth": each.depth, **each.canonical().model_dump(exclude=set(TRAINING_ONLY))} for each in (own, asked)
    )
    return differences(before, after, "its {name} is {before}, not {after}")


def weights_of(model: keras.Model, source: str) -> Weights:
    """The user's own layers are left behind, and with them a classifier that our builder didn't make."""
    networks = networks_in(model)
    if len(networks) != 1 or not (record := record_of(networks[0])):
        raise UserError(f"Weights come from one network that kr.ResNet built, and {source} holds {len(networks)}.")
    network, tensors = networks[0], tensors_of(networks[0])
    sides = dict(zip(("height", "width"), network.inputs[0].shape[1:3], strict=False))
    if all(sides.values()):
        record = record.replace(preprocessing=record.preprocessing.replace(**sides))
    if is_detector(model):
        return Weights(record, source, tensors)
    if LOGITS in tensors and ends_in_own_classifier(model) and not record.fitted_layer:
        classes = tensors[LOGITS][0].shape[1]
        # A softmax over one class could not stand in for the user's own activation.
        if classes > 1 or record.task != "classify":
            return Weights(record if record.class_names else _numbered(record, network, classes), source, tensors)
    tensors.pop(LOGITS, None)
    return Weights(record.without_classifier(), source, tensors)


def _numbered(record: ModelRecord, network: keras.Model, classes: int) -> ModelRecord:
    """A record has a classifier only where it has class names."""
    last = next((layer.activation for layer in network.layers if layer.name == PREDICTIONS), None)
    task = "multilabel" if last is keras.activations.sigmoid else record.task
    return record.replace(task=task, class_names=tuple(map(str, range(classes))))


def is_keras_file(path: Path) -> bool:
    return path.suffix == ".keras" and not path.is_dir()


def read_keras_file(path: Path) -> keras.Model:
    """The model with its loss, which says how to read its output, but no optimizer. No code in the file runs."""
    if not zipfile.is_zipfile(path):
        raise UserError(f"{path} is damaged, or not from Keras 3." if path.exists() else f"There is no {path}.")
    try:
        with safe_mode(), zipfile.ZipFile(path) as archive:
            model = keras.saving.load_model(path.absolute(), compile=False, safe_mode=True)
            if loss := (json.loads(archive.read("config.json")).get("compile_config") or {}).get("loss"):
                model.loss = _loss(loss)
    # Each layer's own code reads its config, so any error can come.
    except Exception as error:
        raise UserError(
            f"{path} can't be opened in Keras's safe mode: {_cause(error)} If it holds a Lambda or a layer of your "
            "own and you trust it, load it with keras.saving.load_model, and pass the model in Python."
        ) from None
    if not isinstance(model, keras.Model):
        raise UserError(f"{path} holds no Keras model.")
    return model


def _loss(config: Any) -> Any:
    try:
        loss = keras.saving.deserialize_keras_object(config, safe_mode=True)
        return keras.tree.map_structure(lambda each: each and keras.losses.get(each), loss)
    except (TypeError, ValueError):
        return _users_own_loss


def _users_own_loss(targets: Any, outputs: Any) -> None:
    """Stands for a loss whose code is not in the file. Unlike no loss, it leaves the output's meaning open."""


def _cause(error: BaseException) -> str:
    """The first sentence of the innermost error. Keras's own go on to print the whole config."""
    while error.__context__ and not error.__suppress_context__:
        error = error.__context__
    return " ".join(str(error).split()).split(". ")[0][:200].rstrip(".") + "."
