"""`kr.fit_head`: the first phase of the finetune recipe, on a model of the user's."""

import keras

from keras_resnet.console import note
from keras_resnet.data.dataset import digest
from keras_resnet.errors import UserError
from keras_resnet.models.names import NORMALISE
from keras_resnet.models.record import ends_in_own_classifier, final_dense, networks_in, record_of, set_record
from keras_resnet.runtime.precision import choose_runtime
from keras_resnet.runtime.seeds import own_random_state
from keras_resnet.tasks import ImageLevel, require
from keras_resnet.training.parts.dataset import Splits
from keras_resnet.training.parts.freezing import freeze
from keras_resnet.training.probe import Probe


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
        "loss" and "accuracy" on the training images, out of fold, and "val_loss" and "val_accuracy".
    """
    if not isinstance(data, Splits):
        raise UserError("fit_head takes what kr.dataset gives: kr.fit_head(model, kr.dataset(DATA)).")
    task = require(data.job.task, ImageLevel, "fit_head")
    data.check_fits(model)
    interface, dense = data.class_names.interface, final_dense(model)[0]

    bfloat16 = choose_runtime(precision).precision == "mixed_bfloat16"
    probe = Probe.of(model, interface, data.job.data, balanced=balance_classes, bfloat16=bfloat16)
    head, training = probe.fit(probe.training), probe.training
    dense.set_weights([head.kernel, head.bias])
    data.soft_heads[digest(head.kernel.tobytes())] = probe.soft_head()
    out_of_fold = task.activate(head.out_of_fold)
    metrics = task.epoch_metrics(out_of_fold, probe.targets[training])
    if not training.all():
        val = task.activate(head.logits(probe.features[~training])), probe.targets[~training]
        metrics |= {f"val_{name}": value for name, value in task.epoch_metrics(*val).items()}
    # Out-of-fold answers are as honest as those on validation images, and there are more of them.
    thresholds = task.calibrated(out_of_fold, probe.targets[training]).get("thresholds")

    layer = None if ends_in_own_classifier(model) else dense.name
    for network in networks_in(model):
        record = record_of(network)
        assert record
        record = record.replace(trained_on=record.body_trained_on).fitted_to(interface)
        set_record(network, record.replace(thresholds=thresholds, fitted_layer=layer))
        network.get_layer(NORMALISE).names_are_given = False
    note("Head: " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
    if networks_in(model):
        freeze(model)
        note("The layers below the head are now frozen. kr.freeze(model, up_to=3) releases the last stage.")
    return metrics
