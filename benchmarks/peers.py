"""The PyTorch side of the benchmarks.

python -m benchmarks.peers cifar CIFAR10.npz mixed|float32
python -m benchmarks.peers photos FOLDER mixed|float32
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAST = torch.channels_last
EPOCHS = 5


def conv_norm(given: int, made: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(given, made, size, stride, size // 2, bias=False), nn.BatchNorm2d(made)]


class Block(nn.Module):
    def __init__(self, given: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.made, self.stride = 4 * width if bottleneck else width, stride
        layers = [*conv_norm(given, width, 1 if bottleneck else 3, stride), nn.ReLU(True), *conv_norm(width, width, 3)]
        self.branch = nn.Sequential(*layers, *([nn.ReLU(True), *conv_norm(width, self.made, 1)] if bottleneck else []))
        self.project = (
            nn.Sequential(*conv_norm(given, self.made, 1, stride)) if bottleneck and given != self.made else None
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.branch(x)
        if self.project:
            x = self.project(x)
        elif self.stride > 1:
            x = nn.functional.pad(x[..., ::2, ::2], (0, 0, 0, 0, 0, self.made - x.shape[1]))
        return y.add_(x).relu_()


def resnet(depth: int) -> nn.Module:
    """ResNet-20 with shortcut A, or ResNet-50 v1."""
    large = depth == 50
    given = first = 64 if large else 16
    layers = [*conv_norm(3, first, 7 if large else 3, 1 + large), nn.ReLU(True), *[nn.MaxPool2d(3, 2, 1)] * large]
    for stage, blocks in enumerate((3, 4, 6, 3) if large else (3, 3, 3)):
        for number in range(blocks):
            layers.append(block := Block(given, first << stage, 2 if stage and not number else 1, large))
            given = block.made
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(given, 1000 if large else 10)]
    return nn.Sequential(*layers, *head).to(DEVICE, memory_format=LAST)


def learn(model: Any, optimizer: Any, x: Tensor, y: Tensor, mixed: bool) -> Tensor:
    optimizer.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16, mixed):
        loss = nn.functional.cross_entropy(model(x.to(DEVICE, memory_format=LAST)), y.to(DEVICE))
    loss.backward()
    optimizer.step()
    return loss


def steps(depth: int, shape: tuple[int, ...], count: int, mixed: bool, compile_mode: str | None) -> Callable[[], float]:
    torch.backends.cudnn.benchmark = True
    model = resnet(depth)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True)
    x, y = torch.randn(shape, device=DEVICE).permute(0, 3, 1, 2), torch.randint(10, shape[:1], device=DEVICE)
    forward = torch.compile(model, mode=compile_mode) if compile_mode else model

    def run() -> float:
        for _ in range(count):
            loss = learn(forward, optimizer, x, y, mixed).detach()
        return loss.item()

    return run


def inference(batch: int) -> Callable[[], Tensor]:
    model, x = resnet(50).cpu().eval(), torch.randn(batch, 224, 224, 3).permute(0, 3, 1, 2)
    return torch.inference_mode()(lambda: model(x))


@torch.inference_mode()
def accuracy(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> float:
    hits = [model.eval()(x.to(DEVICE, memory_format=LAST)).argmax(1).cpu() == y for x, y in batches]
    return torch.cat(hits).float().mean().item()


def cifar(path: str, mixed: bool) -> float:
    """Five epochs of one-cycle SGD, with the paper's crops and flips."""
    data, model = np.load(path), resnet(20)
    x, test = ((torch.tensor(data[key], device=DEVICE) - 120.0) / 64 for key in ("x_train", "x_test"))
    x, y, steps = nn.functional.pad(x, (0, 0, 4, 4, 4, 4)), torch.tensor(data["y_train"]), len(x) // 128
    optimizer = torch.optim.SGD(model.parameters(), 0.2, 0.9, weight_decay=5e-4, nesterov=True, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, EPOCHS * steps, pct_start=0.25)
    for _ in range(EPOCHS):
        for chosen in torch.randperm(len(x))[: steps * 128].split(128):
            rows, columns = torch.randint(9, (2, 128, 1)) + torch.arange(32)
            columns = torch.where(torch.rand(128, 1) < 0.5, columns, columns.flip(1))
            crops = x[chosen[:, None, None], rows[:, :, None], columns[:, None]]
            learn(model, optimizer, crops.permute(0, 3, 1, 2), y[chosen], mixed)
            schedule.step()
    return accuracy(
        model, zip(test.permute(0, 3, 1, 2).split(250), torch.tensor(data["y_test"]).split(250), strict=True)
    )


def photos(folder: str, mixed: bool) -> float:
    """Five epochs of AdamW on all layers of timm's ResNet-18."""
    import timm
    from torchvision.datasets import ImageFolder

    train = ImageFolder(
        f"{folder}/train", timm.data.create_transform(224, is_training=True, scale=(0.35, 1), color_jitter=0)
    )
    test = ImageFolder(f"{folder}/test", timm.data.create_transform(224, crop_pct=0.875))
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=len(train.classes))
    model, batches = model.to(DEVICE, memory_format=LAST), torch.utils.data.DataLoader(train, 32, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-4, EPOCHS * len(batches))
    for _ in range(EPOCHS):
        for x, y in batches:
            learn(model, optimizer, x, y, mixed)
            schedule.step()
    with torch.autocast(DEVICE, torch.bfloat16, mixed):
        return accuracy(model, torch.utils.data.DataLoader(test, 16))


if __name__ == "__main__":
    print({"cifar": cifar, "photos": photos}[sys.argv[1]](sys.argv[2], sys.argv[3] == "mixed"))
