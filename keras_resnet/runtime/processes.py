"""Run one of the package's modules in a new process."""

import os
import sys
from pathlib import Path


def command(module: str, *arguments: object) -> list[str]:
    # -P keeps a stray file in the working folder from shadowing a library.
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def environment(**changes: str) -> dict[str, str]:
    """This process's environment, in which the child finds this same copy of the package."""
    home = str(Path(__file__).parents[2])
    paths = [os.environ.get("PYTHONPATH"), None if Path(home).name == "site-packages" else home]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **changes}
