"""Find the same picture in several files, also after it was re-saved, converted or resized."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import fft, ndimage, sparse, spatial
from scipy.sparse import csgraph

from keras_resnet.config.architecture import SMALL_IMAGE
from keras_resnet.data.decoding import ImageSource, opened, pixels_of
from keras_resnet.data.parallel import in_chunks

SIDE = 32
# All that is needed to recognise an image later, without its file. Runs store these, so the layout is fixed.
SIGNATURE = np.dtype(
    [
        ("digest", "<u8"),
        ("size", "<u4", 2),
        ("loss", "u1"),
        ("luma", "u1", (SIDE, SIDE)),
        ("chroma", "u1", (SIDE // 2, SIDE // 2, 2)),
    ]
)
# How far a format can move pixels, as a factor on the tolerance.
LOSSLESS, LOSSY, PALETTE = 0, 1, 3
# Each image is compared with this many nearest thumbnails, which keeps the search at n log n.
NEIGHBOURS = 16
# Root mean square difference, in grey levels, of the thumbnails' lowest frequencies. No copy is further away.
SEARCH_RADIUS = 3
# Where many images look alike, a copy is at most this share as far away as the rest of them.
CROWD_RATIO = 0.4
# Of the fine detail: enough by itself, and enough where the rest is as faint as compression noise.
CLEAR_CORRELATION, LEAST_CORRELATION = 0.7, 0.35
# Stands between the names of groups that turned out to be one.
JOINED = "\x1f"


@dataclass(frozen=True)
class TrainingImages:
    """What a run and its ancestors trained on."""

    signatures: np.ndarray = field(default_factory=lambda: np.zeros(0, SIGNATURE))
    groups: frozenset[str] = frozenset()
    # Images known by name alone, because a run of format version 1 stored no signatures and its data has gone.
    names: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", frozenset(n for group in self.groups for n in group.split(JOINED)) - {""})

    def __or__(self, other: "TrainingImages") -> "TrainingImages":
        signatures = np.concatenate([self.signatures, other.signatures])
        distinct = signatures[np.unique(signatures["digest"], return_index=True)[1]]
        return TrainingImages(distinct, self.groups | other.groups, self.names | other.names)

    def write(self, path: Path) -> None:
        groups, names = (np.array(sorted(each), str) for each in (self.groups, self.names))
        np.savez_compressed(path, signatures=self.signatures, groups=groups, names=names)

    @classmethod
    def read(cls, path: Path) -> "TrainingImages":
        with np.load(path) as stored:
            return cls(stored["signatures"], frozenset(stored["groups"].tolist()), frozenset(stored["names"].tolist()))


def read_with_signature(source: ImageSource) -> tuple[np.ndarray, np.ndarray]:
    """An image's pixels and signature, from one decoding."""
    if isinstance(source, np.ndarray):
        return source, signature_of(source, LOSSLESS)
    with opened(source) as image:
        lossless = image.format in ("PNG", "BMP", "TIFF", "GIF", "PPM") and image.info.get("compression") != "jpeg"
        loss, pixels = PALETTE if image.mode == "P" else LOSSLESS if lossless else LOSSY, pixels_of(image)
    return pixels, signature_of(pixels, loss)


def signature_of(pixels: np.ndarray, loss: int = LOSSY) -> np.ndarray:
    signature = np.zeros((), SIGNATURE)
    signature["size"], signature["loss"] = pixels.shape[:2], loss
    signature["digest"] = _digest(pixels)
    if pixels.dtype != np.uint8:
        low, high = int(pixels.min()), int(pixels.max())
        pixels = ((pixels - low) * np.float32(255 / max(1, high - low))).astype(np.uint8)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    thumbnail = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=3).convert("RGB")
    signature["luma"] = thumbnail.convert("L")
    signature["chroma"] = np.asarray(thumbnail.reduce(2).convert("YCbCr"))[..., 1:]
    return signature


def array_signatures(images: np.ndarray) -> np.ndarray:
    """Small images get no thumbnails, and so match only identical pixels: many distinct ones look alike."""
    if max(images.shape[1:3]) > SMALL_IMAGE:
        return np.array([signature_of(image, LOSSLESS) for image in images], SIGNATURE)
    signatures = np.zeros(len(images), SIGNATURE)
    signatures["digest"] = np.fromiter(map(_digest, images), np.uint64)
    return signatures


def picture_ids(signatures: np.ndarray) -> np.ndarray:
    """A number for each image, which it shares with its copies alone."""
    _, first, distinct = np.unique(signatures["digest"], return_index=True, return_inverse=True)
    return connected(len(first), *_near_copies(signatures[first]))[distinct]


def has_copy_in(signatures: np.ndarray, others: np.ndarray) -> np.ndarray:
    ids = picture_ids(np.concatenate([signatures, others]))
    return np.isin(ids[: len(signatures)], ids[len(signatures) :])


def has_contrast(signatures: np.ndarray) -> np.ndarray:
    """A flat image has nothing to be recognised by."""
    return signatures["luma"].max((1, 2), initial=0) - signatures["luma"].min((1, 2), initial=255) > 8


def connected(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Number the sets of items that the pairs join."""
    return csgraph.connected_components(sparse.coo_array((np.ones(len(first)), (first, second)), (count, count)))[1]


def _digest(pixels: np.ndarray) -> int:
    # A grey image is the same with one channel and with three.
    grey = pixels.shape[-1] == 1 or (pixels[::7, ::7, :1] == pixels[::7, ::7]).all()
    content = pixels[..., 0] if grey and (pixels[..., :1] == pixels).all() else pixels
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(content).data).digest()[:8])


def _near_copies(signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    luma, rows = signatures["luma"], np.flatnonzero(has_contrast(signatures))
    if len(rows) < 2:
        return rows[:0], rows[:0]
    basis = fft.dct(np.eye(SIDE, dtype=np.float32), norm="ortho")[:, :4] / np.float32(SIDE**0.5)
    points = in_chunks(lambda part: basis.T @ luma[part] @ basis, rows).reshape(len(rows), -1)
    reach = SEARCH_RADIUS / CROWD_RATIO
    # Approximate, so that a crowd of look-alikes can't make the search exhaustive.
    distances, nearest = spatial.KDTree(points).query(points, NEIGHBOURS + 1, eps=5, distance_upper_bound=reach)
    own, rank = np.nonzero(distances <= np.minimum(SEARCH_RADIUS, CROWD_RATIO * distances[:, -1:]))
    pairs = np.unique(np.sort(rows[np.column_stack([own, nearest[own, rank]])]), axis=0)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    same = in_chunks(lambda part: _same_picture(*signatures[part.T]), pairs)
    return pairs[same, 0], pairs[same, 1]


def _same_picture(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether compression and resizing can explain the difference between each pair."""
    one, other = (each["luma"].astype(np.float32) for each in (first, second))
    same_size = (first["size"] == second["size"]).all(1)
    small = first["size"].max(1, initial=0) <= SMALL_IMAGE
    loss = np.maximum(first["loss"], second["loss"])
    distinct = same_size & small & (loss == LOSSLESS)

    # Errors grow as the image shrinks, and resizing adds more at edges.
    scale = SIDE / np.maximum(np.minimum(first["size"], second["size"]).min(1, initial=2**31), SIDE)
    noise = 3 * np.maximum(loss, 1) + 10 * scale + 30 * scale**2
    blur = np.where(same_size, 0.03, 0.1 + 0.4 * scale)
    chroma = [each["chroma"].astype(np.float32) for each in (first, second)]
    made_grey = np.minimum(*(np.abs(each - 128).max((1, 2, 3), initial=0) for each in chroma)) <= 1
    # Formats keep colour less exactly than brightness.
    blue, red = (_close(chroma[0][..., n], chroma[1][..., n], 2 * noise, blur + 0.1) for n in (0, 1))

    # Clipped, so that a few shared edges can't outweigh different textures.
    details = [np.clip(each - ndimage.uniform_filter(each, (1, 3, 3)), -3, 3) for each in (one, other)]
    energy = np.sqrt((details[0] ** 2).sum((1, 2)) * (details[1] ** 2).sum((1, 2)))
    faint = (details[0] - details[1]).std((1, 2)) <= 0.3 + 2.5 * scale * np.maximum(loss, 1)
    needed = np.where(faint, LEAST_CORRELATION, CLEAR_CORRELATION)
    correlated = (details[0] * details[1]).sum((1, 2)) >= needed * energy
    return ~distinct & _close(one, other, noise, blur) & correlated & (made_grey | (blue & red))


def _close(one: np.ndarray, other: np.ndarray, noise: np.ndarray, blur: np.ndarray) -> np.ndarray:
    """Whether every pixel agrees, so that one small mark makes two images distinct."""
    contrast = ndimage.morphological_gradient((one + other) / 2, (1, 3, 3))
    return (np.abs(one - other) <= noise[:, None, None] + blur[:, None, None] * contrast).all((1, 2))
