# SHIM
from keras_resnet.runtime.processes import (  # noqa: F401
    configure_process,
    load_backend_quietly,
    start_backend_quietly,
    without_native_logs,
)
