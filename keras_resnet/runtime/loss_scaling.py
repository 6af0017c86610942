# SHIM
from keras_resnet.runtime.precision import AllReplicasLossScaleOptimizer, loss_scaled  # noqa: F401
