"""Compare pretrained weights with timm and transformers.

python -m benchmarks.parity PHOTOS [NAME...] [--store tests/models/pretrained]

A NAME is a hub name, or random/ and a timm network, which timm then fills with random weights.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contest import Contestant

# The tests keep a few of the peers' numbers for these.
TESTED = (
    *(f"timm/resnet{depth}.a1_in1k" for depth in (18, 34, 50)),
    *("microsoft/resnet-50", "timm/resnet18.tv_in1k", "timm/resnet50d.ra2_in1k"),
)
PUBLISHED = (
    *("timm/resnet34.tv_in1k", "timm/resnet50.tv_in1k", "timm/resnet34d.ra2_in1k"),
    *("timm/resnext50_32x4d.a1h_in1k", "timm/wide_resnet50_2.racm_in1k"),
)
RANDOM = (
    *("resnet18d", "resnet26d", "resnet101d", "resnet200d", "resnet50c", "resnext101_32x8d"),
    *("seresnet50", "seresnext26d_32x4d", "seresnext50_32x4d"),
)
# Two-stage networks that are small enough for the tests to keep whole, as arguments of timm's ResNet.
TINY: dict[str, dict[str, Any]] = {
    "seresnext26d_32x4d": {"cardinality": 4, "base_width": 32, "avg_down": True, "ratio": 0.25},
    "wide_resnet50_2": {"base_width": 128},
}
PIXELS = np.random.RandomState(0).randint(0, 256, (1, 7, 7, 3)).repeat(32, 1).repeat(32, 2)
STRIDES = (32, 16, 8)


def ours(name: str, files: list[Path], strides: tuple[int, ...]) -> dict[str, Any]:
    import keras_resnet as kr

    classifier = kr.load(name)
    model = kr.ResNet(weights=name, input_shape=PIXELS.shape[1:], classifier_activation=None)
    found = {"logits": model(PIXELS).numpy()[0]}
    for stride in strides:
        maps = kr.Backbone(weights=name, output_stride=stride)(PIXELS)
        found[f"stages at {stride}"] = [stage.numpy() for stage in maps.values()]
    return found | {"top": classifier.predict(files).argmax(1)}


def theirs(name: str, files: list[Path], strides: tuple[int, ...]) -> dict[str, Any]:
    import timm
    import torch
    from PIL import Image

    torch.set_grad_enabled(False)
    photos, found = (Image.open(file).convert("RGB") for file in files), {}
    if name.startswith("microsoft"):
        import transformers

        model = transformers.ResNetForImageClassification.from_pretrained(name).eval()
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        logits = model(_normalised()).logits
        top = [int(model(**processor(photo, return_tensors="pt")).logits.argmax()) for photo in photos]
    else:
        address = f"local-dir:{name}" if Path(name).is_dir() else name.removeprefix("timm/")
        model = timm.create_model(address, pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
        logits, top = model(_normalised()), [int(model(transform(photo)[None]).argmax()) for photo in photos]
        for stride in strides:
            stages = timm.create_model(address, pretrained=True, features_only=True, output_stride=stride).eval()
            found[f"stages at {stride}"] = [stage.permute(0, 2, 3, 1).numpy() for stage in stages(_normalised())[1:]]
    return found | {"logits": logits[0].numpy(), "top": np.array(top)}


def write_random(network: str, folder: Path) -> None:
    import timm

    timm.models.save_for_hf(_randomised(timm.create_model(network)), folder, safe_serialization=True)


def write_tiny(network: str, file: Path) -> dict[str, list[float]]:
    """Give its logits at two sizes, whose maps have even and odd sides."""
    import safetensors.torch
    import timm
    import torch

    options = {**TINY[network], "channels": (8, 16), "stem_type": "deep", "stem_width": 4, "num_classes": 6}
    if ratio := options.pop("ratio", None):
        options["block_args"] = {"attn_layer": lambda channels, **_: timm.layers.SEModule(channels, ratio)}
    model = timm.models.ResNet(timm.models.resnet.Bottleneck, (2, 1), **options)
    model.layer3 = model.layer4 = torch.nn.Identity()
    safetensors.torch.save_file(_randomised(model).state_dict(), file)
    return {str(side): _rounded(model(_normalised()[..., :side, :side])[0].numpy()) for side in (224, 100)}


def _randomised(model: Any) -> Any:
    """timm starts each branch at zero and each batch norm as an identity, which would hide most mistakes."""
    import torch

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            # Small branches keep a deep network from blowing rounding errors up.
            module.weight.uniform_(0.5, 1.5).mul_(0.2 if name.endswith("bn3") else 1)
            module.bias.normal_(0, 0.2)
            module.momentum = None
        elif hasattr(module, "reset_parameters"):
            module.reset_parameters()
    model.train()(torch.cat([_normalised(), _normalised().flip(1, 2)]))
    return model.eval()


def _normalised() -> Any:
    import torch

    return torch.tensor((PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float().permute(0, 3, 1, 2)


def _rounded(values: np.ndarray) -> list[float]:
    return values.astype(float).round(5).tolist()


def compare(us: Contestant, peer: Contestant, name: str, files: list[Path]) -> dict[str, Any]:
    """Print the differences, and give a few of the peer's numbers."""
    strides = () if name.startswith("microsoft") else STRIDES
    with tempfile.TemporaryDirectory() as folder:
        source = name
        if name.startswith("random/"):
            peer.call(write_random, name.removeprefix("random/"), Path(folder))
            source, files, strides = folder, files[:4], STRIDES[1:2]
        mine, other = us.call(ours, source, files, strides), peer.call(theirs, source, files, strides)
    stages = [key for key in other if key.startswith("stages")]
    gaps = [np.abs(a - b).max() for key in stages for a, b in zip(mine[key], other[key], strict=True)]
    print(
        f"{name}: logits within {np.abs(mine['logits'] - other['logits']).max():.1e},",
        f"stages within {max(gaps):.1e}," if gaps else "",
        f"same top class on {(mine['top'] == other['top']).mean():.1%} of {len(files)} photos",
        flush=True,
    )
    kept = {key: [_rounded(stage[0, 3, 2, :8]) for stage in other[key]] for key in stages}
    return {"logits": _rounded(other["logits"][::100])} | (kept if name in (TESTED[0], TESTED[-1]) else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("names", nargs="*", default=[*TESTED, *PUBLISHED, *(f"random/{name}" for name in RANDOM)])
    parser.add_argument("--store", type=Path, help="update the peers' numbers and the tiny networks in this folder")
    arguments = parser.parse_args()
    files = sorted(arguments.photos.rglob("*.jpg"))
    with Contestant() as us, Contestant(peer=True) as peer:
        found = {name: compare(us, peer, name, files) for name in arguments.names}
        if folder := arguments.store:
            tiny = {name: peer.call(write_tiny, name, folder.resolve() / f"tiny_{name}.safetensors") for name in TINY}
            (folder / "tiny_outputs.json").write_text(json.dumps(tiny) + "\n")
            file = folder / "peer_outputs.json"
            stored = json.loads(file.read_text()) | {name: found[name] for name in TESTED if name in found}
            file.write_text(json.dumps(stored) + "\n")


if __name__ == "__main__":
    main()
