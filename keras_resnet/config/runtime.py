"""What a run really got from its machine."""

from typing import Literal

from keras_resnet.config.record import Record


class Runtime(Record):
    backend: str
    device: str
    precision: Literal["float32", "mixed_bfloat16", "mixed_float16"]
    xla: bool
    onednn: bool
    devices: int = 1
    hosts: int = 1

    def describe(self) -> str:
        scaling = " with loss scaling" if self.precision == "mixed_float16" else ""
        engine = f"XLA {'on' if self.xla else 'off'}{', oneDNN on' if self.onednn else ''}"
        where = self.device if self.devices == 1 else f"{self.devices} x {self.device} in {self.hosts} host(s)"
        return f"{self.backend} on {where}, {self.precision}{scaling}, {engine}"
