# SHIM
from keras_resnet.training.plan import Job as Job
from keras_resnet.training.plan import make_job as make_job
from keras_resnet.training.plan import preset_for as preset_for
from keras_resnet.training.plan import ranking_metric as ranking_metric
from keras_resnet.training.plan import starting_weights as starting_weights


def recipe_name(*arguments):  # type: ignore[no-untyped-def]  # noqa: ANN002, ANN201
    return preset_for(*arguments).name
