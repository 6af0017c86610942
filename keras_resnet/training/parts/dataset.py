"""`kr.dataset`: the reading, splits, cache and augmentation of `train`, as inputs of `model.fit`."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, Unpack

import keras
import numpy as np

from keras_resnet.config.arguments import DatasetArguments
from keras_resnet.config.model import ClassNames
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.settings import TrainSettings
from keras_resnet.config.sketch import Sketch
from keras_resnet.console import note
from keras_resnet.data.batches import EvaluationBatches, TrainingBatches
from keras_resnet.data.dataset import PARTS, Dataset
from keras_resnet.data.labels import unsure_of
from keras_resnet.data.loader import Loader
from keras_resnet.data.sources import DataLike, open_data
from keras_resnet.data.store import TemporaryFolder
from keras_resnet.errors import UserError
from keras_resnet.models.record import final_activation, final_dense
from keras_resnet.runtime.seeds import own_random_state
from keras_resnet.tasks import TASKS, Classify, ImageLevel, require
from keras_resnet.training.job import Job, make_job, weights_for_any_network
from keras_resnet.training.preparation import prepare_data
from keras_resnet.training.ridge import RidgeHead


@dataclass(frozen=True)
class Splits:
    """What `kr.dataset` gives. `val` and `test` are None where the data has no such split."""

    train: TrainingBatches = field(repr=False)
    val: EvaluationBatches | None = field(repr=False)
    test: EvaluationBatches | None = field(repr=False)
    class_names: ClassNames
    # Images in each split.
    counts: dict[str, int]
    job: Job = field(repr=False)
    originals: Dataset = field(repr=False)
    # By the digest of each kernel that `fit_head` fitted on this data, the softer head that fine-tuning starts from.
    soft_heads: dict[str, RidgeHead] = field(default_factory=dict, repr=False)

    @property
    def task(self) -> str:
        """The task's name, such as "classify", "multilabel" or "detect"."""
        return self.job.task.name

    @property
    def preprocessing(self) -> Preprocessing:
        return self.job.plan.preprocessing

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.preprocessing.shape

    @property
    def files(self) -> dict[str, list[str]]:
        """Each split's image names. For `val` and `test` they are in the order of the batches."""
        batches = {part: getattr(self, part) for part in self.counts}
        return {part: each.originals.splits["train"].names.tolist() for part, each in batches.items()}

    def check_fits(self, model: keras.Model) -> None:
        """That the model takes these images, and ends in a Dense layer for these labels."""
        inputs = getattr(model, "inputs", None) or []
        shape = tuple(inputs[0].shape[1:]) if len(inputs) == 1 else ()
        if len(shape) != 3:
            raise UserError(
                "The model needs one declared input of images. Start it with keras.Input(data.input_shape)."
            )
        if any(size not in (None, own) for size, own in zip(shape, self.input_shape, strict=True)):
            raise UserError(
                f"The model takes images of shape {shape}, and the data has {self.input_shape}. "
                "Build it with input_shape=data.input_shape."
            )
        task, dense = require(self.job.task, ImageLevel, "A Dense layer"), final_dense(model)[0]
        if dense.units != len(task.class_names):
            raise UserError(
                f"The model has {dense.units} outputs, and the data has {len(task.class_names)} classes. "
                "Build it with class_names=data.class_names."
            )
        if (last := final_activation(model)) in {"softmax", "sigmoid"} - {task.activation}:
            raise UserError(f"The model ends in a {last}, and this data's labels need a {task.activation}.")


@own_random_state()
def dataset(
    data: DataLike, *, label_mode: Literal["int", "categorical", "masked"] = "int", **options: Unpack[DatasetArguments]
) -> Splits:
    """Read, split and cache DATA as `train` does. `.train`, `.val` and `.test` give (images, labels) batches.

    Args:
        data: any DATA.
        label_mode: "int" is for `sparse_categorical_crossentropy`, and "categorical" gives one-hot rows. With several
            labels an image, labels are always rows of 0 and 1, for `binary_crossentropy`. That loss can't pass over
            an unsure label, so images with one are in the batches only with "masked", for `MaskedBinaryCrossentropy`.
        **options: as for `train`. `recipe` chooses the augmentation: "finetune" for photos, else "fast".
            With `balance_classes=True`, training batches also have sample weights.
    """
    if unknown := options.keys() - DatasetArguments.__annotations__.keys():
        raise UserError(
            f"Unknown setting {min(unknown)!r}. The settings are: {', '.join(DatasetArguments.__annotations__)}."
        )
    if label_mode not in ("int", "categorical", "masked"):
        raise UserError(f"label_mode must be 'int', 'categorical' or 'masked', not {label_mode!r}.")
    settings = TrainSettings.gather(None, options)
    opened, cache = open_data(data, settings), TemporaryFolder()
    settings = settings.replace(
        recipe=settings.recipe or TASKS[opened.task].defaults.recipe or ("finetune" if opened.photos else "fast"),
        balance_classes=bool(settings.balance_classes),
    )
    weights = weights_for_any_network(settings, opened)
    job = make_job(weights, prepare_data(opened, weights, settings, cache.path, cache.path), settings)
    # `fit_head` and the scores still use every label that is known.
    batched = job if label_mode == "masked" else _without_unsure(job)
    task, plan, splits = job.task, batched.plan, batched.data.splits
    if label_mode == "int" and isinstance(task, Classify) and (plan.recipe.mixup or plan.recipe.cutmix):
        raise UserError(
            "Mixup and CutMix blend labels. Give label_mode='categorical', and use categorical_crossentropy."
        )

    def finish(targets: np.ndarray) -> np.ndarray:
        return targets.argmax(1).astype(np.int32) if label_mode == "int" and isinstance(task, Classify) else targets

    def encode(part: str, labels: np.ndarray) -> np.ndarray:
        return finish(task.batch_targets(labels, splits[part].labels))

    val_digests = job.data.splits["val"].digests if "val" in job.data.splits else ()
    # Images that were left out may be copies of training images, so they count as those.
    sketch = Sketch.of_images(set(opened.splits["train"].digests) - set(val_digests), val_digests)
    names = ClassNames(job.record.interface.replace(trained_on=(sketch,)))
    originals, in_batches = (
        opened.with_recorded_split({part: split.names.tolist() for part, split in each.data.splits.items()})
        for each in (job, batched)
    )
    shared = {
        part: (names, replace(originals, splits={"train": split}), cache) for part, split in in_batches.splits.items()
    }
    val, test = (
        EvaluationBatches(splits[part], partial(encode, part), plan.recipe.batch_size, *shared[part])
        if part in splits
        else None
        for part in ("val", "test")
    )
    counts = {part: len(splits[part]) for part in PARTS if part in splits}
    note(f"Data: {', '.join(f'{count} {part}' for part, count in counts.items())}; {plan.preprocessing.describe()}")
    train = TrainingBatches(Loader(splits["train"], task.targets, plan), finish, *shared["train"])
    return Splits(train, val, test, names, counts, job, originals)


def _without_unsure(job: Job) -> Job:
    """Keras's own loss would train on the -1 of an unsure label."""
    splits = job.data.splits
    sure = {part: split.take(np.array([not unsure_of(row) for row in split.labels])) for part, split in splits.items()}
    if not (lost := sum(map(len, splits.values())) - sum(map(len, sure.values()))):
        return job
    advice = "To use their other labels, give label_mode='masked' and compile with kr.MaskedBinaryCrossentropy()."
    if not len(sure["train"]):
        raise UserError(f"Every training image has an unsure label (-1), which Keras's loss would train on. {advice}")
    note(f"{lost} images have an unsure label (-1), and are left out of the batches. {advice}")
    return make_job(job.weights, job.data.with_splits(**sure), job.settings)
