"""Read timm's and transformers' safetensors files, from the Hugging Face hub or a folder, into our layout."""

import itertools
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import getproxies

import huggingface_hub
import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that some files hold)
import numpy as np
import safetensors.numpy
from huggingface_hub import constants, errors

from keras_resnet.config.architecture import Architecture
from keras_resnet.config.model import ModelRecord
from keras_resnet.config.preprocessing import IMAGENET, Normalisation, Preprocessing
from keras_resnet.console import note
from keras_resnet.errors import UserError, is_disk_full
from keras_resnet.models.names import layer_name
from keras_resnet.models.pretrained.weights import Tensors, Weights

WEIGHTS_FILE = "model.safetensors"
# timm's repositories don't list ImageNet's class names; this one does.
IMAGENET_NAMES = "microsoft/resnet-50"
PILLOW_BICUBIC = 3
# Other networks can have the same tensors and compute something else, as timm's anti-aliased ResNets do.
KINDS = r"(se|wide_)?resne(t|xt)\d*[cd]?(_2|_\d+x\d+d)?"
# A later upload can't change these repositories' weights, preprocessing or class names. Others are read at "main".
REVISIONS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet34.a1_in1k": "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "timm/resnet34.tv_in1k": "1b7b21cca82ff974d341713f777bf740c2db38c4",
    "timm/resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "timm/resnet34d.ra2_in1k": "a5413743ca8b64733faaab21d68820b410c66acb",
    "timm/resnet50d.ra2_in1k": "ea1a9b5ed97c7ca1b1401a81bbf9a19c9044797b",
    "timm/resnext50_32x4d.a1h_in1k": "cc736cb0940158d05966023116d90fca4c38dae3",
    "timm/wide_resnet50_2.racm_in1k": "30f73aceaaa1911830a9795b83ab1908dba18719",
    IMAGENET_NAMES: "34c2154c194f829b11125337b98c8f5f9965ff19",
}
NOT_FOUND = "there is no such model, on the hub or as a local path. Check the name"
REFUSALS = {
    401: "the hub answered 401, so the name is wrong, the model is private, or your token is invalid. "
    "Check the name, and HF_TOKEN or `hf auth login`",
    403: "the hub or a proxy answered 403. Check that your account and your network may reach this model",
    404: NOT_FOUND,
    407: "the proxy answered 407 and wants a login. Put it in HTTPS_PROXY",
    429: "the hub answered 429, too many requests. Wait a few minutes, or get a higher limit with `hf auth login`",
}


def read_hub(name: str) -> Weights:
    path = _fetch_pinned(name, WEIGHTS_FILE)
    if path is None:
        raise UserError(f"{name} has no {WEIGHTS_FILE} on the Hugging Face hub. Pickled weights are never loaded.")
    # The cache names a file's folder by its commit. The other files must come from the same one.
    return _read(name, path, partial(_fetch, name, revision=path.parent.name))


def read_local(path: Path) -> Weights:
    file = path / WEIGHTS_FILE if path.is_dir() else path

    def beside(name: str) -> Path | None:
        return file.with_name(name) if file.name == WEIGHTS_FILE and file.with_name(name).is_file() else None

    return _read(str(path.absolute()), file, beside)


def _fetch_pinned(repository: str, file: str) -> Path | None:
    try:
        return _fetch(repository, file, REVISIONS.get(repository))
    except UserError:
        cached = huggingface_hub.try_to_load_from_cache(repository, file) if repository in REVISIONS else None
        if not isinstance(cached, str):
            raise
    note(f"The pinned revision of {repository} is out of reach, so the cached {Path(cached).parent.name} is used.")
    return Path(cached)


def _fetch(repository: str, file: str, revision: str | None) -> Path | None:
    """None only where the hub has said that there is no such file.

    The cache comes first, so that a run never waits for the network and its weights don't change under it.
    """
    try:
        if cached := huggingface_hub.try_to_load_from_cache(repository, file, revision=revision):
            return Path(cached) if isinstance(cached, str) else None
        # One request without retries, because the download would retry for minutes. It is the download that
        # caches a file's absence.
        with suppress(errors.RemoteEntryNotFoundError):
            url = huggingface_hub.hf_hub_url(repository, file, revision=revision)
            huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The HTTP client's errors share no base class: a bad proxy can be an ImportError.
        if is_disk_full(error):
            raise
        command = f"hf download {repository}{f' --revision {revision}' if revision else ''} --local-dir DIR"
        raise UserError(
            f"{file} of {repository} is not in the cache, and can't be had from the Hugging Face hub: {_cause(error)}. "
            f"Or run `{command}` on a machine that is online, and give DIR in the name's place."
        ) from None


def _cause(error: Exception) -> str:
    """Why a request failed, and what to do."""
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "offline mode is on. Unset HF_HUB_OFFLINE"
    if isinstance(error, errors.HFValidationError):
        return NOT_FOUND
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        return REFUSALS.get(status, f"the hub answered {status}. Try again later")
    if isinstance(error, PermissionError):
        return f"{error}. Set HF_HOME to a folder that you can write to"
    # Only the variables' names, because their values can hold a password.
    proxies = [f"{scheme.upper()}_PROXY" for scheme in ("https", "http", "all") if scheme in getproxies()]
    suspect = f"the proxy in {' and '.join(proxies)}" if proxies else "the network, and whether it needs HTTPS_PROXY"
    return f"the request failed ({type(error).__name__}: {str(error).rstrip('.')}). Check {suspect}"


def _json(path: Path | None) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path else {}


def _read(source: str, path: Path, companion: Callable[[str], Path | None]) -> Weights:
    try:
        stored = safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} is not a safetensors file ({error}). Pickled weights are never loaded.") from None
    config = _json(companion("config.json"))
    if not config:
        note(f"{source} has no config.json: assuming v1.5 and torchvision's ImageNet preprocessing.")
    kind = config.get("architecture", config.get("model_type", "resnet"))
    unusual = config.get("downsample_in_first_stage") or config.get("hidden_act", "relu") != "relu"
    if unusual or not re.fullmatch(KINDS, kind):
        raise UserError(
            f"{source} is a {kind}, with layers that the builder doesn't have. "
            "ResNet, ResNet-D, ResNeXt, wide and SE ResNets can be loaded."
        )
    architecture, tensors = convert(stored, source, "v1" if config.get("downsample_in_bottleneck") else "v1.5")

    timm = config.get("pretrained_cfg", {})
    processor = _json(companion("preprocessor_config.json")) if "model_type" in config else {}
    if config and not (timm or processor):
        note(f"{source} doesn't state its preprocessing: assuming torchvision's for ImageNet.")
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

    record = ModelRecord(
        architecture=architecture,
        normalisation=normalisation,
        preprocessing=preprocessing,
        class_names=_class_names(config, tensors["logits"][0].shape[-1] if "logits" in tensors else 0),
        licence=_licence(companion),
    )
    return Weights(record, source, tensors)


def _licence(companion: Callable[[str], Path | None]) -> str | None:
    try:
        card = companion("README.md")
    except UserError as error:
        note(f"The weights' licence is not recorded. {error}")
        return None
    return huggingface_hub.ModelCard.load(card).data.get("license") if card else None


def _class_names(config: dict[str, Any], classes: int) -> tuple[str, ...]:
    if len(config.get("label_names", ())) == classes:
        return tuple(config.get("label_names", ()))
    if classes == 1000 and "id2label" not in config:
        try:
            config = _json(_fetch_pinned(IMAGENET_NAMES, "config.json"))
        except UserError:
            note(f"Classes are numbered, because their names need `hf download {IMAGENET_NAMES} config.json`.")
    return tuple(config.get("id2label", {}).get(str(index), str(index)) for index in range(classes))


# From here on: PyTorch's tensor names and layouts, turned into ours.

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
