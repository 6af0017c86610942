# SHIM
from typing import Any

from keras_resnet.models.introspection import classifier_record as classifier_record
from keras_resnet.models.introspection import ends_in_own_classifier as ends_in_own_classifier
from keras_resnet.models.introspection import final_activation as final_activation
from keras_resnet.models.introspection import is_own_classifier as is_own_classifier
from keras_resnet.models.introspection import last_dense, output_paths
from keras_resnet.models.introspection import networks_in as networks_in
from keras_resnet.models.introspection import record_of as record_of
from keras_resnet.models.introspection import records_in as records_in
from keras_resnet.models.introspection import set_record as set_record


def heads(model: Any) -> list[Any]:  # SHIM
    return [(path.models, path.layer) for path in output_paths(model)]


def final_dense(model: Any) -> tuple[Any, Any]:  # SHIM
    return last_dense(model).layer, last_dense(model).inputs[0]
