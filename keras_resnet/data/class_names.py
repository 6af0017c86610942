# SHIM
from keras_resnet.data.dataset import as_text, match_name, model_labels, model_positions, relabelled

__all__ = ["as_text", "match_name", "model_labels", "model_positions", "relabelled"]
