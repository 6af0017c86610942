# SHIM
from keras_resnet.runtime.hardware import Gpu, find_gpus, share_gpu_memory, worker_environments  # noqa: F401
