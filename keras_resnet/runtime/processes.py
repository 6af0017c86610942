"""Run one of the package's modules in a new process."""

import os
import sys
from pathlib import Path

# Without these, TensorFlow takes nearly all of a card's memory at its first operation, and JAX three quarters.
GROWING_MEMORY = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def command(module: str, *arguments: object) -> list[str]:
    # -P keeps a stray file in the working folder from shadowing a library.
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def environment(**changes: str) -> dict[str, str]:
    """This process's environment, in which the child finds this same copy of the package and shares the GPUs."""
    home = str(Path(__file__).parents[2])
    paths = [os.environ.get("PYTHONPATH"), None if Path(home).name == "site-packages" else home]
    own = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    # Latency is timed on the CPU. JAX's default is still the first platform in the list.
    if (platforms := os.environ.get("JAX_PLATFORMS")) and "cpu" not in platforms:
        own["JAX_PLATFORMS"] = f"{platforms},cpu"
    return {**GROWING_MEMORY, **os.environ, **own, **changes}
