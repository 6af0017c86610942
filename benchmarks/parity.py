"""Compare pretrained weights with timm and transformers.

python -m benchmarks.parity PHOTOS [--store tests/models/pretrained/peer_outputs.json]
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contest import Contestant

MODELS = ("timm/resnet18.a1_in1k", "timm/resnet34.a1_in1k", "timm/resnet50.a1_in1k", "microsoft/resnet-50")
PIXELS = np.random.RandomState(0).randint(0, 256, (1, 7, 7, 3)).repeat(32, 1).repeat(32, 2)
STRIDES = (32, 16, 8)


def ours(name: str, files: list[Path]) -> dict[str, Any]:
    import keras_resnet as kr

    found = {"logits": kr.ResNet(weights=name, classifier_activation=None)(PIXELS).numpy()[0]}
    for stride in STRIDES if name.startswith("timm") else ():
        maps = kr.Backbone(weights=name, output_stride=stride)(PIXELS)
        found[f"stages at {stride}"] = [stage.numpy() for stage in maps.values()]
    return found | {"top": kr.load(name).predict(files).argmax(1)}


def theirs(name: str, files: list[Path]) -> dict[str, Any]:
    import timm
    import torch
    import transformers
    from PIL import Image

    torch.set_grad_enabled(False)
    tensor = torch.tensor((PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float().permute(0, 3, 1, 2)
    photos, found = (Image.open(file).convert("RGB") for file in files), {}
    if name.startswith("timm"):
        short = name.removeprefix("timm/")
        model = timm.create_model(short, pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
        logits, top = model(tensor), [int(model(transform(photo)[None]).argmax()) for photo in photos]
        for stride in STRIDES:
            stages = timm.create_model(short, pretrained=True, features_only=True, output_stride=stride).eval()
            found[f"stages at {stride}"] = [stage.permute(0, 2, 3, 1).numpy() for stage in stages(tensor)[1:]]
    else:
        model = transformers.ResNetForImageClassification.from_pretrained(name).eval()
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        logits = model(tensor).logits
        top = [int(model(**processor(photo, return_tensors="pt")).logits.argmax()) for photo in photos]
    return found | {"logits": logits[0].numpy(), "top": np.array(top)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--store", type=Path, help="write a few of the peers' numbers here, for the tests")
    arguments = parser.parse_args()
    files, stored = sorted(arguments.photos.rglob("*.jpg")), {}
    with Contestant() as us, Contestant(peer=True) as peer:
        for name in MODELS:
            mine, other = us.call(ours, name, files), peer.call(theirs, name, files)
            stages = [key for key in other if key.startswith("stages")]
            gaps = [np.abs(a - b).max() for key in stages for a, b in zip(mine[key], other[key], strict=True)]
            print(
                f"{name}: logits within {np.abs(mine['logits'] - other['logits']).max():.1e},",
                f"stages within {max(gaps):.1e}," if gaps else "",
                f"same top class on {(mine['top'] == other['top']).mean():.1%} of {len(files)} photos",
            )
            stored[name] = {"logits": other["logits"][::100].astype(float).round(5).tolist()}
            for key in stages if name == MODELS[0] else ():
                stored[name][key] = [stage[0, 3, 2, :8].astype(float).round(5).tolist() for stage in other[key]]
    if arguments.store:
        arguments.store.write_text(json.dumps(stored) + "\n")


if __name__ == "__main__":
    main()
