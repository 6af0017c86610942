"""Draw reproducible weights without disturbing the caller's random numbers."""

import random
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def own_random_state(seed: int | None = None) -> Iterator[None]:
    """Keras seeds initializers and dropout from Python's generator, whose state this restores afterwards."""
    state = random.getstate()
    try:
        if seed is not None:
            random.seed(seed)
        yield
    finally:
        random.setstate(state)
