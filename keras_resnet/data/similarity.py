"""Find images of one scene from their thumbnails: frames of a clip, changed versions of a photo, shots of one spot.

No network is needed, so every task, recipe and trial gets the same answer, and gets it before the split.
"""

from functools import cache

import numpy as np
from scipy import fft, ndimage, sparse

from keras_resnet.config.architecture import SMALL_IMAGE
from keras_resnet.data.copies import SIDE, connected, has_contrast
from keras_resnet.data.parallel import in_chunks

# Each image is compared with the others in its leaf of each tree, which keeps the search at n log n.
LEAF, TREES = 1024, 3
# The neighbour that shows how alike unrelated images are.
CROWD = 20
# The most that two palettes of one scene differ: as a share of the crowd's squared distance, and outright.
PALETTE_RATIO, PALETTE_DISTANCE = 0.55, 0.22
# Fewer colours than this, as in drawings, scans and close-ups, are alike by chance.
LEAST_COLOURS = 30
# Neighbours that are laid over an image in each round. Later rounds join the pieces of a clip.
OVERLAID, ROUNDS, AHEAD = 4, 5, 0.6
# One minus the correlation of two images' detail: at the best coarse alignment, and after refining it.
COARSE_MISMATCH, MISMATCH = 0.45, 0.17
# An overlay stands out if its mismatch is at most this share of the crowd's.
MISMATCH_RATIO = 0.35
# Many distinct figures on a plain ground, such as digits, fit over each other, as do blurs and the pictures of a
# fixed camera. They need this share.
SIMPLE_RATIO = 0.12
# A plain image has this share of its pixels within a tenth of its range. Where most are plain, they are figures.
PLAIN_SHARE, MOSTLY_PLAIN = 0.35, 2 / 3
# The squared slope of a blur's detail. That of a photo is about 1.4.
SMOOTH = 0.6
# Bands of detail, each between two Gaussian blurs: one to align by, and one to judge by.
BROAD, FINE = (1, 3), (0.6, 1.5)
CENTRE = (SIDE - 1) / 2


def same_palette(signatures: np.ndarray) -> np.ndarray:
    """Pairs whose colours are far more alike than the crowd's, from whatever viewpoint."""
    rows = _detailed(signatures)
    palettes = in_chunks(_palettes, signatures[rows])
    varied = in_chunks(_colour_counts, palettes) >= LEAST_COLOURS
    if len(rows := rows[varied]) <= 2 * CROWD:
        return np.zeros((0, 2), int)
    distances, nearest = neighbours(palettes[varied], CROWD)
    ratios = distances / np.maximum(np.minimum(distances[:, -1:], distances[nearest, -1]), 1e-6)
    own, rank = np.nonzero((ratios < PALETTE_RATIO) & (distances < PALETTE_DISTANCE))
    return rows[np.column_stack([own, nearest[own, rank]])]


def turned_arrays(images: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For arrays too small for thumbnails, a number that only exactly mirrored or turned copies share."""
    if max(images.shape[1:3]) > SMALL_IMAGE:
        return rows
    # Whole numbers, and small enough for every sum to be exact.
    key = np.random.default_rng(0).integers(0, 2**22, images.shape[1:]).astype(float)
    keys = [key, key[::-1], key[:, ::-1], key[::-1, ::-1]]
    keys += [each.swapaxes(0, 1) for each in keys if key.shape[0] == key.shape[1]]
    matrix = np.stack(keys, -1).reshape(key.size, -1)
    sums = np.sort(in_chunks(lambda part: images[part].reshape(-1, key.size) @ matrix, rows))
    return np.unique(sums, axis=0, return_inverse=True)[1]


def overlapping(signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs that show the same detail once one is shifted, turned, mirrored or zoomed.

    Also give whether each stands out. The others are as alike as their crowd, as are the frames of a fixed camera.
    """
    rows = _detailed(signatures)
    if len(rows) < 2:
        return np.zeros((0, 2), int), np.zeros(0, bool)
    luma = signatures["luma"][rows]
    descriptors = in_chunks(_palettes, signatures[rows]), in_chunks(_rings, luma)
    simple = in_chunks(_is_smooth, luma) | (in_chunks(_is_plain, luma).mean() > MOSTLY_PLAIN)
    distances, nearest = zip(*(neighbours(each, CROWD) for each in descriptors), strict=True)
    controls, crowd = np.hstack([each[:, [each.shape[1] // 2, -1]] for each in nearest]), np.full(len(rows), np.nan)

    def mismatches(pairs: np.ndarray) -> np.ndarray:
        return in_chunks(lambda part: _mismatches(luma[part[:, 0]], luma[part[:, 1]]), pairs)

    links, clear, groups = np.zeros((0, 2), int), np.zeros(0, bool), np.arange(len(rows))
    # Overlaying takes most of the time, so it starts with the nearest image and those well ahead of the crowd.
    others = np.hstack([each[:, :OVERLAID] for each in nearest])
    wanted = np.hstack([each[:, :OVERLAID] <= np.maximum(each[:, :1], AHEAD * each[:, -1:]) for each in distances])
    for _ in range(ROUNDS):
        pairs = np.unique(np.sort(np.column_stack([np.nonzero(wanted)[0], others[wanted]])), axis=0)
        pairs = pairs[groups[pairs[:, 0]] != groups[pairs[:, 1]]]
        found = mismatches(pairs)
        pairs, found = pairs[found < MISMATCH_RATIO], found[found < MISMATCH_RATIO]
        new = np.intersect1d(pairs, np.flatnonzero(np.isnan(crowd)))
        against = np.column_stack([new.repeat(controls.shape[1]), controls[new].ravel()])
        crowd[new] = mismatches(against).reshape(-1, controls.shape[1]).min(1)
        detailed, usual = ~simple[pairs].any(1), crowd[pairs].min(1)
        stands_out = found < np.where(detailed & (usual > MISMATCH), MISMATCH_RATIO, SIMPLE_RATIO) * usual
        kept = stands_out | (detailed & (found < MISMATCH))
        if not kept.any():
            break
        links, clear = np.concatenate([links, pairs[kept]]), np.concatenate([clear, stands_out[kept]])
        groups = connected(len(rows), *links.T)
        grown = np.isin(groups, groups[pairs[kept]])
        others = np.hstack([neighbours(each, OVERLAID, groups, grown)[1] for each in descriptors])
        wanted = np.broadcast_to(grown[:, None], others.shape)
    return rows[links], clear


def neighbours(
    points: np.ndarray, count: int, groups: np.ndarray | None = None, asking: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Squared distances to the nearest points, and their rows, by random projection trees.

    With `groups`, they are the nearest outside each point's group, and are found only where `asking` is true.
    """
    count, rng = min(count, len(points) - 1), np.random.default_rng(0)
    groups = np.arange(len(points)) if groups is None else groups
    distances = np.full((len(points), count), np.inf, np.float32)
    nearest = np.arange(len(points))[:, None].repeat(count, 1)
    nodes = [np.arange(len(points))] * (TREES if len(points) > LEAF else 1)
    while nodes:
        rows = nodes.pop()
        if len(rows) > LEAF:
            direction = np.subtract(*points[rng.choice(rows, 2, replace=False)], dtype=np.float32)
            along = in_chunks(lambda part, direction=direction: points[part] @ direction, rows)
            nodes += np.array_split(rows[np.argsort(along, kind="stable")], 2)
            continue
        own = rows if asking is None else rows[asking[rows]]
        one, leaf = points[own].astype(np.float32), points[rows].astype(np.float32)
        block = np.maximum((one**2).sum(1)[:, None] + (leaf**2).sum(1) - 2 * one @ leaf.T, 0)
        block[groups[own, None] == groups[rows]] = np.inf
        best = np.argpartition(block, count - 1)[:, :count]
        found = np.take_along_axis(block, best, 1)
        found[(rows[best][:, :, None] == nearest[own, None]).any(2)] = np.inf
        found, best = np.hstack([distances[own], found]), np.hstack([nearest[own], rows[best]])
        order = np.argsort(found, kind="stable")[:, :count]
        distances[own], nearest[own] = np.take_along_axis(found, order, 1), np.take_along_axis(best, order, 1)
    return distances, nearest


def _detailed(signatures: np.ndarray) -> np.ndarray:
    """The rows whose thumbnails are neither flat nor enlarged."""
    return np.flatnonzero(has_contrast(signatures) & (signatures["size"].max(1, initial=0) >= SIDE))


def _palettes(signatures: np.ndarray) -> np.ndarray:
    """The roots of a histogram of colours, taken at one exposure. Each pixel is shared among the nearest bins."""
    luma = signatures["luma"].reshape(-1, SIDE // 2, 2, SIDE // 2, 2).mean((2, 4), np.float32).reshape(-1, SIDE**2 // 4)
    exposure = np.maximum(luma.mean(1, keepdims=True), 16)
    chroma = (signatures["chroma"].reshape(*luma.shape, 2).astype(np.float32) - 128) / exposure[..., None]

    def shares(places: np.ndarray, bins: int) -> np.ndarray:
        return np.maximum(1 - np.abs(places.clip(0, bins - 1)[..., None] - np.arange(bins, dtype=np.float32)), 0)

    light, (blue, red) = shares(2 * luma / exposure - 0.5, 4), shares(8 + 12 * np.tanh(np.moveaxis(chroma, 2, 0)), 17)
    counts = (light[..., None] * blue[..., None, :]).reshape(*luma.shape, 4 * 17).transpose(0, 2, 1) @ red
    return np.sqrt(counts.reshape(-1, 4 * 17 * 17) / luma.shape[1]).astype(np.float16)


def _colour_counts(palettes: np.ndarray) -> np.ndarray:
    """The perplexity: the number of equally common colours that would be as varied."""
    shares = palettes.astype(np.float32) ** 2
    return np.exp(-(shares * np.log(shares + 1e-9)).sum(1))


def _is_plain(luma: np.ndarray) -> np.ndarray:
    shades, step = np.sort(luma.reshape(-1, SIDE**2), 1), int(PLAIN_SHARE * SIDE**2)
    return (shades[:, step:] - shades[:, :-step]).min(1) <= (shades[:, -10] - shades[:, 10]) / 10


def _is_smooth(luma: np.ndarray) -> np.ndarray:
    detail = _detail(luma, *FINE)
    slopes = (np.diff(detail, axis=1) ** 2).mean((1, 2)) + (np.diff(detail, axis=2) ** 2).mean((1, 2))
    return slopes < SMOOTH * (detail**2).mean((1, 2))


def _rings(luma: np.ndarray) -> np.ndarray:
    """The strength of each wave around each ring about the centre, which turning and mirroring leave alone."""
    rings = (_samplers()[2] @ luma.reshape(-1, SIDE**2).T.astype(np.float32)).T
    waves = np.abs(fft.rfft(_standardised(rings).reshape(-1, 7, 32))[..., 1:9]).reshape(-1, 56)
    return np.hstack([waves, 32**0.5 * _standardised(rings).reshape(-1, 7, 32).mean(2)])


def _standardised(values: np.ndarray) -> np.ndarray:
    values = values - values.mean(-1, keepdims=True)
    return values / (np.sqrt(np.einsum("...i,...i", values, values))[..., None] + 1e-6)


@cache
def _poses() -> tuple[np.ndarray, np.ndarray]:
    """The coarse alignments: matrices that turn, mirror and zoom, and shifts."""
    turns = [np.array([[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]]) for a in np.radians(np.arange(0, 360, 11.25))]
    matrices = [zoom * turn * [1, side] for zoom in (1, 0.82, 1.22) for side in (1, -1) for turn in turns]
    return np.array(matrices), np.mgrid[-6:7:1.5, -6:7:1.5].reshape(2, -1).T


@cache
def _samplers() -> list[sparse.csr_array]:
    """Matrices that read from a thumbnail its central disc under each matrix and each shift, and its rings."""
    grid, (matrices, shifts) = np.mgrid[-9:10:2, -9:10:2].reshape(2, -1).T, _poses()
    disc = grid[np.hypot(*grid.T) < 10]
    rings = np.arange(2, 15, 2)[:, None, None] * matrices[:32, 0]
    samplers = []
    for points in disc @ matrices.transpose(0, 2, 1), disc + shifts[:, None], rings:
        near = np.maximum(1 - np.abs(points.reshape(-1, 2, 1) + CENTRE - np.arange(SIDE)), 0).astype(np.float32)
        samplers.append(sparse.csr_array((near[:, 0, :, None] * near[:, 1, None]).reshape(-1, SIDE**2)))
    return samplers


@cache
def _blur(sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter1d(np.eye(SIDE, dtype=np.float32), sigma, 0)


def _detail(luma: np.ndarray, fine: float, coarse: float) -> np.ndarray:
    """A band of frequencies with its contrast evened out, so that a few strong edges can't outweigh the rest."""
    (low, high, wide), luma = map(_blur, (coarse, fine, 2)), luma.astype(np.float32)
    band = high @ luma @ high.T - low @ luma @ low.T
    return band / np.sqrt(wide @ band**2 @ wide.T + 2)


def _mismatches(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """One minus the correlation of each pair's fine detail, where they overlap best."""
    count, (matrices, shifts) = len(one), _poses()
    result = np.ones(count)
    if not count:
        return result

    def discs(images: np.ndarray, sampler: sparse.csr_array, poses: int) -> np.ndarray:
        values = sampler @ _detail(images, *BROAD).reshape(count, -1).T
        return _standardised(np.ascontiguousarray(values.T).reshape(count, poses, -1))

    turned, shifted = discs(one, _samplers()[0], len(matrices)), discs(other, _samplers()[1], len(shifts))
    scores = (turned @ shifted.transpose(0, 2, 1)).reshape(count, -1)
    close = scores.max(1) > 1 - COARSE_MISMATCH
    if close.any():
        matrix, shift = np.divmod(scores[close].argmax(1), len(shifts))
        warps = np.concatenate([matrices[matrix], -matrices[matrix] @ shifts[shift, :, None]], 2)
        result[close] = _refined(one[close], other[close], warps.astype(np.float32))
    return result


def _refined(one: np.ndarray, other: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """Lucas and Kanade's method improves the affine `warps`, from the other image's places to those of the one."""
    count = len(one)
    places = np.vstack([np.mgrid[:SIDE, :SIDE].reshape(2, -1) - CENTRE, np.ones(SIDE**2)]).astype(np.float32)

    def laid_over(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        at = warps @ places
        inside = (np.abs(at).max(1) < CENTRE - 1) & (np.abs(places).max(0) < CENTRE - 1)
        y, x = (at + CENTRE).clip(0, SIDE - 1).transpose(1, 0, 2)
        tall = images.reshape(-1, SIDE)
        return ndimage.map_coordinates(tall, [y + SIDE * np.arange(count)[:, None], x], order=1), inside

    moving, fixed = _detail(one, *BROAD), _detail(other, *BROAD)
    slopes = np.stack(np.gradient(fixed, axis=(1, 2)), 1).reshape(count, 2, 1, -1)
    effects = (slopes * places).reshape(count, 6, -1)
    for _ in range(3):
        values, inside = laid_over(moving)
        used = effects * inside[:, None]
        errors = (fixed.reshape(count, -1) - values)[..., None]
        step = np.linalg.solve(used @ used.transpose(0, 2, 1) + np.eye(6, dtype=np.float32), used @ errors)
        warps = warps + warps[:, :, :2] @ step.reshape(count, 2, 3)
    values, inside = laid_over(_detail(one, *FINE))
    first, second = (_standardised(each * inside) for each in (values, _detail(other, *FINE).reshape(count, -1)))
    return 1 - (first * second).sum(1)
