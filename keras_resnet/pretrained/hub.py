"""Read a safetensors file and its companions, from the Hugging Face hub or from a folder."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that some files hold)
import safetensors.numpy
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

from keras_resnet.config.preprocessing import IMAGENET, Normalisation, Preprocessing
from keras_resnet.console import note
from keras_resnet.errors import UserError
from keras_resnet.pretrained.layouts import architecture_of, convert
from keras_resnet.pretrained.weights import Weights

WEIGHTS_FILE = "model.safetensors"
# timm's repositories don't list ImageNet's class names; this one does.
IMAGENET_NAMES = "microsoft/resnet-50"
PILLOW_BICUBIC = 3


def read_hub(name: str) -> Weights:
    path = _fetch(name, WEIGHTS_FILE)
    if path is None:
        raise UserError(
            f"{name} is no local path, and can't be had from the Hugging Face hub or its cache. Check the name, or run "
            f"`hf download {name} --local-dir DIR` on a machine that is online and give DIR in its place."
        )
    return _read(name, path, lambda companion: _fetch(name, companion))


def read_local(path: Path) -> Weights:
    file = path / WEIGHTS_FILE if path.is_dir() else path

    def beside(name: str) -> Path | None:
        return file.with_name(name) if file.name == WEIGHTS_FILE and file.with_name(name).is_file() else None

    return _read(str(path.absolute()), file, beside)


def _fetch(repository: str, file: str) -> Path | None:
    """The cache first, so that a run never waits for the network and its weights don't change under it."""
    for cached_only in (True, False):
        try:
            return Path(huggingface_hub.hf_hub_download(repository, file, local_files_only=cached_only))
        except (EntryNotFoundError, HfHubHTTPError, HFValidationError):
            continue
    return None


def _json(path: Path | None) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path else {}


def _read(source: str, path: Path, companion: Callable[[str], Path | None]) -> Weights:
    try:
        tensors = convert(safetensors.numpy.load_file(path), source)
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} is not a safetensors file ({error}). Pickled weights are never loaded.") from None
    config = _json(companion("config.json"))
    if not config:
        note(f"{source} has no config.json: assuming v1.5 and torchvision's ImageNet preprocessing.")
    kind = config.get("architecture", config.get("model_type", "resnet"))
    unusual = config.get("downsample_in_first_stage") or config.get("hidden_act", "relu") != "relu"
    if unusual or not re.fullmatch(r"resnet\d*", kind):
        raise UserError(f"{source} is a {kind} with layers that plain ResNets don't have, so it can't be loaded.")

    timm = config.get("pretrained_cfg", {})
    processor = _json(companion("preprocessor_config.json")) if "model_type" in config else {}
    size = timm.get("input_size", [processor.get("size", 224)])[-1]
    size = size["shortest_edge"] if isinstance(size, dict) else size
    bicubic = timm.get("interpolation") == "bicubic" or processor.get("resample") == PILLOW_BICUBIC
    preprocessing = Preprocessing(
        height=size,
        width=size,
        crop_fraction=(timm or processor).get("crop_pct", 0.875),
        crop_rounding="down" if processor else "even",
        interpolation="bicubic" if bicubic else "bilinear",
    )
    mean, deviation = timm.get("mean", processor.get("image_mean")), timm.get("std", processor.get("image_std"))
    normalisation = IMAGENET
    if mean and deviation:
        normalisation = Normalisation(mean=tuple(255 * m for m in mean), deviation=tuple(255 * d for d in deviation))

    card = companion("README.md")
    return Weights(
        source,
        architecture_of(tensors, "v1" if config.get("downsample_in_bottleneck") else "v1.5", source),
        normalisation,
        preprocessing,
        _class_names(config, tensors["logits"][0].shape[-1] if "logits" in tensors else 0),
        huggingface_hub.ModelCard.load(card).data.get("license") if card else None,
        tensors,
    )


def _class_names(config: dict[str, Any], classes: int) -> tuple[str, ...]:
    if len(config.get("label_names", ())) == classes:
        return tuple(config.get("label_names", ()))
    if classes == 1000 and "id2label" not in config:
        config = _json(_fetch(IMAGENET_NAMES, "config.json"))
        if not config:
            note(f"Classes are numbered, because their names need `hf download {IMAGENET_NAMES} config.json`.")
    return tuple(config.get("id2label", {}).get(str(index), str(index)) for index in range(classes))
