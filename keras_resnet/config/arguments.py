# SHIM: delete once no one writes Unpack[...] with these.

import os
from collections.abc import Sequence
from typing import Literal, TypedDict

ShortcutName = Literal["A", "B", "C", "D", "none"]
VersionName = Literal["v1", "v1.5", "v2"]
PathLike = str | os.PathLike[str]


class VariantArguments(TypedDict, total=False):
    stages: Sequence[int] | str | None
    family: Literal["imagenet", "cifar"] | None
    block: Literal["basic", "bottleneck", "single"] | None
    shortcut: ShortcutName | None
    version: VersionName | None
    width: float | None
    stem: Literal["7x7", "3x3", "deep"] | None
    groups: int | None
    group_width: int | None
    squeeze_excite: float | None
    dropout: float | None
    stochastic_depth: float | None
    zero_init: bool | None
    shortcut_scale: float | None
    merge: Literal["add", "concat"] | None


class DataArguments(TypedDict, total=False):
    task: Literal["classify", "multilabel", "regress", "detect", "segment"] | None
    image_column: str | None
    label_columns: Sequence[str] | str | None
    label_separator: str | None
    group_column: str | None
    split_column: str | None
    class_level: Sequence[int] | int | None
    boxes: bool | None


class DatasetArguments(DataArguments, total=False):
    size: int | tuple[int, int] | str | None
    resize: Literal["crop", "stretch", "pad"] | None
    seed: int
    val_fraction: float | None
    train_images: int | None
    recipe: Literal["fast", "paper", "finetune", "detect"] | None
    batch_size: int | None
    flip: bool | None
    mixup: float | None
    cutmix: float | None
    randaugment: float | None
    balance_classes: bool | None


class TrainArguments(VariantArguments, DatasetArguments, total=False):
    depth: int | None
    weights: PathLike | None
    metric: str | None
    epochs: int | None
    learning_rate: float | None
    weight_decay: float | None
    label_smoothing: float | None
    weight_averaging: float | None
    head_start: bool | None
    small_steps: float | None
    precision: Literal["float32", "mixed", "mixed_bfloat16", "mixed_float16"] | None
    xla: bool | None
    checkpoint_seconds: int


class SearchArguments(TrainArguments, total=False):
    depths: Sequence[int] | str
    shortcuts: Sequence[ShortcutName] | str
    widths: Sequence[float] | str
    versions: Sequence[VersionName] | str
    weight_sets: Sequence[PathLike] | str
    sizes: Sequence[int | tuple[int, int] | str] | str
    learning_rates: Sequence[float] | str
    weight_decays: Sequence[float] | str
    strategy: Literal["grid", "random", "bayesian", "halving"]
    max_trials: int | None
    max_params: float | None
    max_latency_ms: float | None
    repeats: int
    finalists: int
    final_epochs: int | None
    time_budget: float | None
    workers: int
    export: PathLike | None


class PruneArguments(TypedDict, total=False):
    max_params: float | None
    max_latency_ms: float | None
    epochs: int
