"""Regression on the leaves' severity, beside scikit-learn's ridge on timm's pooled ResNet-50-D features.

python -m benchmarks.regression LEAVES
"""

import argparse
import csv
import tempfile
from pathlib import Path

from benchmarks.contest import PEER_PYTHON, ours, timed_command

TARGET = "severity"


def peer(folder: Path) -> float:
    """Its test MAE, on whole pictures like ours. Leave-one-out chooses the penalty."""
    import timm
    import torch
    from PIL import Image
    from sklearn.linear_model import RidgeCV
    from sklearn.metrics import mean_absolute_error

    model = timm.create_model("resnet50d.ra2_in1k", pretrained=True, num_classes=0)
    model = model.eval().to(memory_format=torch.channels_last)
    view = timm.data.create_transform(224, crop_pct=1, crop_mode="squash", interpolation="bicubic")

    def read(part: str) -> tuple[torch.Tensor, list[float]]:
        rows = list(csv.DictReader((folder / f"{part}.csv").read_text().splitlines()))
        images = torch.stack([view(Image.open(folder / f"leaf/{row['id']}.jpg")) for row in rows])
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            return torch.cat(list(map(model, images.split(16)))).float(), [float(row[TARGET]) for row in rows]

    ridge, (features, truth) = RidgeCV([10 ** (n / 2) for n in range(-6, 9)]).fit(*read("train")), read("test")
    return float(mean_absolute_error(truth, ridge.predict(features)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("leaves", type=lambda text: Path(text).resolve())
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        print(peer(arguments.leaves))
        return
    with tempfile.TemporaryDirectory() as out:
        run, seconds, _ = ours("train", arguments.leaves, "--label-columns", TARGET, "--task", "regress", "--out", out)
    test = run["test"]
    print(f"keras-resnet: MAE {test['mae']:.3f} in {seconds:.0f} s; {test['coverage']:.1%} inside their interval")
    print(f"The median: MAE {test['median']['mae']:.3f}")
    error, seconds, _ = timed_command([PEER_PYTHON, "-m", "benchmarks.regression", arguments.leaves, "--peer"])
    print(f"timm and scikit-learn: MAE {float(error):.3f} in {seconds:.0f} s")


if __name__ == "__main__":
    main()
