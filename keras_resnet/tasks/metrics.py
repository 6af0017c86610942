"""Scores, how they are shown, and their 95% intervals. Images of one group are right or wrong together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

Z = float(special.ndtri(0.975))
# Each image's group, where "" stands alone. With None, all do.
Groups = Sequence[str] | np.ndarray | None
Scores = dict[str, Any]


@dataclass(frozen=True)
class Metric:
    """A score that can rank models. In text, it is its title."""

    key: str
    title: str
    # 1 where higher is better, and -1 where lower is.
    sign: int = 1
    # A share is from 0 to 1, and is shown in percent.
    is_share: bool = True

    def __str__(self) -> str:
        return self.title

    @property
    def heading(self) -> str:
        return self.title if self.title[1].isupper() else self.title[0].upper() + self.title[1:]

    @property
    def column(self) -> str:
        """Its name in a run's history, which is Keras's."""
        return "accuracy" if self.key == "top1" else self.key

    def format(self, value: float, decimals: int = 2) -> str:
        return f"{value:.{decimals}%}" if self.is_share else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    def span(self, interval: Sequence[float]) -> str:
        return " to ".join(self.format(end, 1) for end in interval)

    def describe(self, scores: Scores) -> str:
        interval = scores.get(f"{self.key}_interval")
        return self.format(scores[self.key]) + (f" (95% interval {self.span(interval)})" if interval else "")


def by_key(*metrics: Metric) -> dict[str, Metric]:
    return {metric.key: metric for metric in metrics}


def percent(value: float | None) -> str | None:
    return None if value is None else f"{value:.1%}"


def span(interval: Sequence[float] | None) -> str | None:
    return f"{interval[0]:.1%} to {interval[1]:.1%}" if interval else None


def class_means(rows: np.ndarray) -> np.ndarray:
    """Each row's mean over the classes that have a score, or 0 where none has."""
    return np.nansum(rows, 1) / np.maximum(np.isfinite(rows).sum(1), 1)


def none_if_nan(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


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
        """From a share under each row of `counts`, NaN where it has none. A class's rests on `count` groups."""
        count = min(count or self.groups, self.groups)
        # A faultless score is the same in every sample, and yet is not certain.
        return self.t_interval(values, 0, 1, count) or wilson_interval(float(values[0]), count)

    def t_interval(self, values: np.ndarray, lowest: float, highest: float, count: int = 0) -> list[float] | None:
        """The same for any score within these bounds. None where the samples don't vary."""
        count, samples = count or self.groups, values[1:][np.isfinite(values[1:])]
        if count < 2 or not len(samples) or np.ptp(samples) < 1e-12:
            return None
        margin = samples.std() * math.sqrt(self.drawn / (self.groups - 1)) * special.stdtrit(count - 1, 0.975)
        return np.clip([values[0] - margin, values[0] + margin], lowest, highest).tolist()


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
