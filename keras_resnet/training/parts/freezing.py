"""`kr.freeze`: what a recipe's phase does to the stages, on a model of the user's."""

import keras

from keras_resnet.errors import UserError
from keras_resnet.models.backbone import Stages
from keras_resnet.models.record import networks_in
from keras_resnet.runtime.private import heed_next_trainable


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
