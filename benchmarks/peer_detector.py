"""The PyTorch side of the detection benchmark: torchvision's Faster R-CNN on ResNet-18 with a pyramid.

python -m benchmarks.peer_detector VOC_FOLDER [SEED]
"""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch
from huggingface_hub import hf_hub_download
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.io import decode_image
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import box_convert

from benchmarks.peers import DEVICE, LAST

# SIZE is that of the longer side.
SIZE, EPOCHS, BATCH, RATE = 320, 4, 4, 3e-4
CORNERS = ("xmin", "ymin", "xmax", "ymax")

# A picture's pixels, and its boxes' corners, class names and difficult marks.
Example = tuple[Tensor, Tensor, list[str], Tensor]


def read(folder: Path, split: str) -> list[Example]:
    examples = []
    for name in (folder / "ImageSets" / "Main" / f"{split}.txt").read_text().split():
        objects = ElementTree.parse(folder / "Annotations" / f"{name}.xml").findall("object")
        corners = torch.tensor([[float(each.findtext(f"bndbox/{key}")) for key in CORNERS] for each in objects])
        corners = corners.reshape(-1, 4)
        has_area = (corners[:, 2:] > corners[:, :2]).all(1)
        objects = [each for each, kept in zip(objects, has_area, strict=True) if kept]
        examples.append(
            (
                decode_image(folder / "JPEGImages" / f"{name}.jpg", "RGB", apply_exif_orientation=True),
                # VOC counts pixels from 1, and includes the last.
                (corners[has_area] - torch.tensor([1, 1, 0, 0])).clamp(min=0),
                [each.findtext("name") for each in objects],
                torch.tensor([each.findtext("difficult") == "1" for each in objects], dtype=torch.bool),
            )
        )
    return examples


def detector(classes: int) -> nn.Module:
    """torchvision's defaults: frozen batch norms, a frozen stem and first stage, and five levels."""
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    weights = load_file(hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors"))
    backbone.body.load_state_dict({key: value for key, value in weights.items() if not key.startswith("fc.")})
    backbone.register_forward_pre_hook(lambda _, given: given[0].contiguous(memory_format=LAST))
    return FasterRCNN(backbone, classes + 1, min_size=SIZE, max_size=SIZE).to(DEVICE, memory_format=LAST)


def learn(model: nn.Module, optimizer: Any, batch: list[Example], classes: list[str]) -> None:
    images, targets = [], []
    for pixels, corners, names, _ in batch:
        if torch.rand(()) < 0.5:
            width = pixels.shape[2]
            pixels, corners = pixels.flip(2), (corners[:, [2, 1, 0, 3]] - torch.tensor([width, 0, width, 0])).abs()
        labels = torch.tensor([1 + classes.index(name) for name in names], dtype=torch.long)
        images.append(pixels.to(DEVICE) / 255)
        targets.append({"boxes": corners.to(DEVICE), "labels": labels.to(DEVICE)})
    optimizer.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = sum(model(images, targets).values())
    loss.backward()
    optimizer.step()


@torch.inference_mode()
def score(model: nn.Module, examples: list[Example], classes: list[str]) -> dict[str, float]:
    """In float32, since bfloat16 would round the boxes to whole pixels."""
    true, predicted = [], []
    for image, (pixels, corners, names, difficult) in enumerate(examples):
        found = model.eval()([pixels.to(DEVICE) / 255])[0]
        boxes = box_convert(found["boxes"], "xyxy", "xywh").tolist()
        for box, label, sure in zip(boxes, found["labels"].tolist(), found["scores"].tolist(), strict=True):
            predicted.append({"image_id": image, "category_id": label - 1, "bbox": box, "score": sure})
        for box, name, mark in zip(box_convert(corners, "xyxy", "xywh").tolist(), names, difficult, strict=True):
            described = {"bbox": box, "area": box[2] * box[3], "iscrowd": int(mark)}
            true.append({"id": len(true) + 1, "image_id": image, "category_id": classes.index(name), **described})
    truth = COCO()
    truth.dataset = {
        "images": [{"id": number} for number in range(len(examples))],
        "categories": [{"id": number} for number in range(len(classes))],
        "annotations": true,
    }
    truth.createIndex()
    scored = COCOeval(truth, truth.loadRes(predicted), "bbox")
    scored.evaluate()
    scored.accumulate()
    scored.summarize()
    return {"map": scored.stats[0], "map50": scored.stats[1]}


def train_and_test(folder: Path, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    train, test = read(folder, "train"), read(folder, "test")
    classes = sorted({name for _, _, names, _ in train + test for name in names})
    model = detector(len(classes))
    batches = torch.utils.data.DataLoader(train, BATCH, shuffle=True, collate_fn=list)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, EPOCHS * len(batches), pct_start=0.1)
    for _ in range(EPOCHS):
        for batch in batches:
            learn(model, optimizer, batch, classes)
            schedule.step()
    return score(model, test, classes)


if __name__ == "__main__":
    # pycocotools prints as it works.
    with contextlib.redirect_stdout(sys.stderr):
        scores = train_and_test(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)
    print(json.dumps(scores))
