"""95% intervals of scores. Images of one group, such as a clip's frames, are right or wrong together."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

Z = float(special.ndtri(0.975))
# Each image's group, where "" stands alone. With None, all do.
Groups = Sequence[str] | np.ndarray | None


def group_numbers(groups: Groups, images: int) -> np.ndarray:
    """From 0, in the order in which the groups first appear."""
    if groups is None:
        return np.arange(images)
    numbers: dict[str | int, int] = {}
    return np.array([numbers.setdefault(group or index, len(numbers)) for index, group in enumerate(groups)], int)


class Bootstrap:
    """`counts` says how often each image is counted: once in the first row, and then in each sample of the groups."""

    def __init__(self, groups: np.ndarray, samples: int = 200, most_images: int | None = None) -> None:
        """`groups` are `group_numbers`. Where scoring is slow, a sample has about `most_images`."""
        self.groups = int(groups.max(initial=0)) + 1
        self.drawn = (
            min(self.groups, math.ceil(self.groups * most_images / len(groups))) if most_images else self.groups
        )
        # Unlike a Generator's, these draws stay the same in every version of NumPy, which a search may outlast.
        draws = np.random.RandomState(0).multinomial(self.drawn, np.full(self.groups, 1 / self.groups), samples)
        self.counts = np.vstack([np.ones(self.groups, int), draws])[:, groups]

    def interval(self, values: np.ndarray, count: int | None = None) -> list[float]:
        """From a score under each row of `counts`, NaN where it has none. A class's rests on `count` groups."""
        count, samples = min(count or self.groups, self.groups), values[1:][np.isfinite(values[1:])]
        if count < 2 or not len(samples) or np.ptp(samples) < 1e-12:
            # A faultless score is the same in every sample, and yet is not certain.
            return wilson_interval(float(values[0]), count)
        error = samples.std() * math.sqrt(self.drawn / (self.groups - 1))
        return np.clip(values[0] + np.array([-1, 1]) * special.stdtrit(count - 1, 0.975) * error, 0, 1).tolist()


def wilson_interval(share: float, count: float) -> list[float]:
    """For a proportion of independent trials. It holds for small counts, and for a share near one."""
    centre, half = share + Z**2 / (2 * count), Z * math.sqrt(share * (1 - share) / count + (Z / (2 * count)) ** 2)
    low, high = ((centre + side * half) / (1 + Z**2 / count) for side in (-1, 1))
    return [0.0 if share == 0 else low, 1.0 if share == 1 else high]


def proportion_interval(hits: np.ndarray, groups: np.ndarray) -> list[float]:
    """Wilson's, for as many independent images as would vary as much as these groups do (Korn and Graubard)."""
    groups, share = np.unique(groups, return_inverse=True)[1], float(hits.mean())
    sizes = np.bincount(groups)
    # What the images are worth if each group's all agree, which is assumed where nothing shows otherwise.
    worth = len(hits) ** 2 / (sizes**2).sum()
    if len(sizes) > 1 and 0 < share < 1:
        variance = ((np.bincount(groups, hits) - share * sizes) ** 2).sum() / len(hits) ** 2 / (1 - 1 / len(sizes))
        shown = share * (1 - share) / max(variance, 1e-12) * (Z / special.stdtrit(len(sizes) - 1, 0.975)) ** 2
        worth = np.clip(shown, worth, len(hits))
    return wilson_interval(share, float(worth))
