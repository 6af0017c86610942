"""The parts of `train` on a model of the user's: its head, fine-tuning, frozen stages, optimizer and schedule."""

from collections.abc import Sized
from typing import Any

import keras
import numpy as np

from keras_resnet.config.recipe import PRESETS, Recipe, RecipeName, RecipeOptions, resolve_recipe
from keras_resnet.console import note
from keras_resnet.data.dataset import digest
from keras_resnet.errors import UserError
from keras_resnet.inference.predictor import pooled_features
from keras_resnet.models import introspection
from keras_resnet.models.backbone import Stages
from keras_resnet.models.introspection import classifier_record, last_dense, networks_in, record_of, set_record
from keras_resnet.models.names import NORMALISE
from keras_resnet.models.pretrained.weights import Weights, tensors_of
from keras_resnet.runtime.precision import choose_runtime, loss_scaled
from keras_resnet.runtime.private import heed_next_trainable, running_fit
from keras_resnet.runtime.processes import own_random_state
from keras_resnet.tasks import ImageLevel, require
from keras_resnet.training.dataset import Splits, job_of
from keras_resnet.training.head import Baseline, Probe, get_head, logit_units, set_head
from keras_resnet.training.history import in_words
from keras_resnet.training.optimizers import Schedule, make_optimizer


@own_random_state()
def fit_head(
    model: keras.Model, data: Splits, *, balance_classes: bool = True, precision: str | None = None
) -> dict[str, float]:
    """Fit the model's last Dense layer in place, by ridge regression from one pass over the images.

    The network below it is left frozen, since an optimizer's usual learning rate would undo the fit: `kr.freeze`
    releases stages, and `model.trainable = True` all of them.
    The model's record takes the data's classes and preprocessing. `data.val` is not fitted on.

    Args:
        model: from a builder, or your own functional or Sequential model that ends in a Dense layer.
        data: from `kr.dataset`.
        balance_classes: give each class the same total weight.
        precision: of the pass over the images, as for `train`.

    Returns:
        An epoch's metrics, such as "loss" and "accuracy", on the training images, out of fold, and with "val_".
    """
    task = require(job_of(data, "fit_head").task, ImageLevel, "fit_head")
    _check_fits(model, data, task)
    interface, bfloat16 = data.class_names.interface, choose_runtime(precision).precision == "mixed_bfloat16"
    probe = Probe.of(model, interface, data.job.data, balanced=balance_classes, bfloat16=bfloat16)
    logits, validating = probe.fit_into(model)
    data.restart_heads[_head_digest(model)] = probe.restart_head()

    # Out-of-fold answers are as honest as those on validation images, and there are more of them.
    learnt = task.calibrated(task.activate(logits[probe.training]), probe.targets[probe.training])
    scale, offset = logit_units(model, task)
    as_built = introspection.ends_in_own_classifier(model) and np.allclose(scale, 1) and np.allclose(offset, 0)
    for network in networks_in(model):
        record = record_of(network)
        assert record
        record = record.replace(trained_on=record.body_trained_on).fitted_to(interface)
        set_record(network, record.replace(**learnt, fitted_layer=None if as_built else last_dense(model).layer.name))
        network.get_layer(NORMALISE).names_are_given = False
    metrics = probe.metrics(logits, validating)
    note(f"Head: {in_words(metrics)}")
    if networks_in(model):
        freeze(model)
        note("The layers below the head are now frozen. kr.freeze(model, up_to=3) releases the last stage.")
    return metrics


def _check_fits(model: keras.Model, data: Splits, task: ImageLevel) -> None:
    """That the model takes these images, and ends in a Dense layer for these labels."""
    inputs = getattr(model, "inputs", None) or []
    shape = tuple(inputs[0].shape[1:]) if len(inputs) == 1 else ()
    if len(shape) != 3:
        raise UserError("The model needs one declared input of images. Start it with keras.Input(data.input_shape).")
    if any(size not in (None, own) for size, own in zip(shape, data.input_shape, strict=True)):
        raise UserError(
            f"The model takes images of shape {shape}, and the data has {data.input_shape}. "
            "Build it with input_shape=data.input_shape."
        )
    if (outputs := last_dense(model).layer.units) != len(task.class_names):
        raise UserError(
            f"The model has {outputs} outputs, and the data needs {len(task.class_names)}. "
            "Build it with class_names=data.class_names."
        )
    if (last := introspection.final_activation(model)) in ("softmax", "sigmoid") and last != task.activation:
        needed = task.activation if isinstance(task.activation, str) else "linear output"
        raise UserError(f"The model ends in a {last}, and this data's labels need a {needed}.")


def _head_digest(model: keras.Model) -> str:
    return digest(last_dense(model).layer.get_weights()[0].tobytes())


class FineTuning(keras.callbacks.Callback):
    """Undo a `fit` unless it lowers the validation loss. If it does, calibrate the model again.

    Straight after `fit_head`, training restarts from a more strongly regularised head, which leaves the other layers
    something to learn. It judges the weights that `fit` ends with, wherever it stands among the callbacks.
    `kept` says whether the result was kept. The model must end in a Dense layer, as for `fit_head`.

    Args:
        data: from `kr.dataset`, with a validation split.
    """

    def __init__(self, data: Splits) -> None:
        super().__init__()
        self.task = require(job_of(data, "FineTuning").task, ImageLevel, "FineTuning")
        if data.val is None:
            raise UserError("FineTuning needs data with a validation split.")
        self.data, self.val = data, data.val.split
        self.kept: bool | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        _check_fits(self.model, self.data, self.task)
        self._baseline = Baseline(self.model, self.task, self.val, self._answers(self._features()))
        self._record = classifier_record(self.model)
        if head := self.data.restart_heads.get(_head_digest(self.model)):
            set_head(self.model, self.task, head.kernel, head.bias)
        if fit := running_fit():
            fit.callbacks.append(keras.callbacks.LambdaCallback(on_train_end=self._conclude))

    def on_train_end(self, logs: Any = None) -> None:
        # Already here, for the callbacks after this one that save or score the model.
        self._judge()
        if not running_fit():
            self._conclude(logs)

    def _conclude(self, logs: Any) -> None:
        """After all other callbacks, of which some set weights, as `EarlyStopping` does."""
        if self._state() != self._judged:
            self._judge()
        note(self._verdict)
        del self._baseline
        if logs is not None:
            # For `Report`.
            logs["kept"] = self.kept

    def _judge(self) -> None:
        features = self._features()
        self.kept, self._verdict = self._baseline.keep_better(self._answers(features))
        learnt = self.task.calibrated(self._answers(features), self._baseline.targets)
        if not self.kept:
            learnt = {name: getattr(self._record, name, None) for name in learnt}
        if record := classifier_record(self.model):
            for network in networks_in(self.model):
                set_record(network, record.replace(**learnt))
        self._judged = self._state()

    def _state(self) -> list[str]:
        return [digest(weight.tobytes()) for weight in self.model.get_weights()]

    @own_random_state()
    def _features(self) -> np.ndarray:
        return pooled_features(self.model, self.data.class_names.interface, self.val, bfloat16=False)

    def _answers(self, features: np.ndarray) -> np.ndarray:
        kernel, bias = get_head(self.model, self.task)
        return self.task.activate(features @ kernel + bias)


def freeze(model: keras.Model, up_to: int | str | None = "all", *, batch_norm: bool = True) -> None:
    """Freeze the network up to and including a stage, and unfreeze the rest of it. Compile afterwards.

    Args:
        model: from a builder, or your own model with one inside.
        up_to: a stage's number or name, such as 3 or "stage3"; 0 or "stem"; "all"; or None for no stage.
        batch_norm: keep batch norm frozen in the stages that train too, as the finetune recipe does.
    """
    if not (networks := networks_in(model)):
        raise UserError("The model holds no network from kr.ResNet or its relatives, so it has no stages to freeze.")
    for network in networks:
        stages = Stages(network)
        names = [stage.name for stage in stages]
        frozen = {None: 0, "all": len(names)} | {key: n + 1 for n, name in enumerate(names) for key in (n, name)}
        if up_to not in frozen:
            raise UserError(f"up_to must be 0 to {len(names) - 1}, one of {names}, 'all' or None, not {up_to!r}.")
        # A frozen model hides its layers' weights from the optimizer, whatever they say themselves.
        for each in (model, network):
            if not each.trainable:
                each.trainable = True
        stages.freeze_batch_norm(batch_norm)
        stages.train_from(frozen[up_to])
        # So that `base.trainable` says what is so.
        if not network.trainable_weights:
            network.trainable = False
    heed_next_trainable(model)


def optimizer(
    recipe: RecipeName,
    model: keras.Model,
    batches: Sized | int,
    *,
    epochs: int,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
) -> keras.optimizers.Optimizer:
    """A recipe's optimizer with its schedule, and with loss scaling if the network is float16.

    Args:
        recipe: "finetune" is AdamW at a rate that fits the network's weights, "fast" is Muon, and "paper" is SGD.
            "detect" is Muon, with a lower rate for a backbone that is partly frozen, as a pretrained one is.
        model: from a builder, or your own model with one inside.
        batches: the training data set, such as `data.train`, or the number of steps in an epoch.
        epochs: as given to `fit`. After them the learning rate is zero.
        learning_rate: the peak, in place of the recipe's.
        weight_decay: in the terms of the recipe's optimizer.
    """
    resolved = _recipe(recipe, model, batches, epochs, learning_rate, weight_decay)
    precision = networks_in(model)[0].dtype_policy.name
    made = make_optimizer(resolved, precision, networks_in(model)[0])
    return loss_scaled(made) if precision == "mixed_float16" else made


def schedule(
    recipe: RecipeName, model: keras.Model, batches: Sized | int, *, epochs: int, learning_rate: float | None = None
) -> Schedule:
    """A recipe's learning-rate schedule, for any Keras optimizer. The arguments are those of `optimizer`."""
    return Schedule(_recipe(recipe, model, batches, epochs, learning_rate, None))


def _recipe(
    name: RecipeName, model: keras.Model, batches: Sized | int, epochs: int, rate: float | None, decay: float | None
) -> Recipe:
    options = RecipeOptions.of(
        {"recipe": name, "epochs": epochs, "batch_size": 1, "learning_rate": rate, "weight_decay": decay}
    )
    network = next(iter(networks_in(model)), None)
    if network is None or (record := record_of(network)) is None:
        raise UserError("A recipe follows from the network, and the model holds none from kr.ResNet or its relatives.")
    try:
        steps = batches if isinstance(batches, int) else len(batches)
    except TypeError:
        steps = 0
    if epochs < 1:
        raise UserError("A schedule needs one epoch or more. kr.fit_head fits the head alone.")
    if steps < 1:
        raise UserError("Give the training batches, such as data.train, or the number of steps in an epoch.")
    # A recipe that spares pretrained stages can only tell them by the frozen stem.
    name, stem = options.recipe or name, Stages(network)[0].layers
    pretrained = PRESETS[name].fits_head or not all(layer.trainable for layer in stem)
    scale = Weights(record, tensors=tensors_of(network)).kernel_scale if pretrained else 0
    # With batches of one, a recipe's images are its steps.
    side = record.preprocessing.side
    return resolve_recipe(name, options, record.architecture, images=steps, side=side, flip=False, kernel_scale=scale)
