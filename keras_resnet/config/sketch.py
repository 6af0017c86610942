"""A trace of a model's training images that can be handed on with the model."""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Iterable
from typing import Self

from keras_resnet.config.record import Record

# A block is one byte that picks its hash function, and then its bits. Eight images set about a fifth of them.
BLOCK_BITS, BLOCK_BYTES, BLOCK_IMAGES = 32, 5, 8


class Sketch(Record):
    """A Bloom filter of the images' digests, too coarse to show that any one image is in it.

    Every training image matches, and so does about one in five of all other images. So only a whole folder of
    matches means anything. Each block's hash function is chosen so that the held-out images don't match.
    """

    blocks: str
    # Whether only the classifier was fitted on these images, so that a new classifier has not seen them.
    head_only: bool = False

    @classmethod
    def of_images(cls, trained: Iterable[str], held_out: Iterable[str] = (), *, head_only: bool = False) -> Self:
        sides = set(trained), set(held_out)
        blocks = [(list[bytes](), list[bytes]()) for _ in range(2 + sum(map(len, sides)) // BLOCK_IMAGES)]
        for side, digests in enumerate(sides):
            for number, hashes in map(_hashed, digests):
                blocks[number % len(blocks)][side].append(hashes)
        return cls(blocks=b64encode(b"".join(_block(*each) for each in blocks)).decode(), head_only=head_only)

    def matches(self, digests: Iterable[str]) -> list[tuple[bool, float]]:
        """For each image, whether it matches, and the chance that it would if it was not trained on."""
        blocks, found = b64decode(self.blocks), []
        for number, hashes in map(_hashed, digests):
            start = number % (len(blocks) // BLOCK_BYTES) * BLOCK_BYTES
            bits = int.from_bytes(blocks[start + 1 : start + BLOCK_BYTES])
            found.append((bool(bits & _bit(hashes, blocks[start])), bits.bit_count() / BLOCK_BITS))
        return found


def joined(*sketches: Iterable[Sketch]) -> tuple[Sketch, ...]:
    return tuple(dict.fromkeys(sketch for each in sketches for sketch in each))


def _hashed(digest: str) -> tuple[int, bytes]:
    """A number that picks the image's block, and its value under each hash function."""
    hashes = hashlib.sha512(digest.encode()).digest()
    return int.from_bytes(hashes[:4]), hashes[4:]


def _bit(hashes: bytes, function: int) -> int:
    return 1 << hashes[function] % BLOCK_BITS


def _block(trained: list[bytes], held_out: list[bytes]) -> bytes:
    tried = []
    for function in range(len(_hashed("")[1])):
        bits = sum({_bit(each, function) for each in trained})
        tried.append((sum(bool(bits & _bit(each, function)) for each in held_out), function, bits))
        if not tried[-1][0]:
            break
    _, function, bits = min(tried)
    return bytes([function]) + bits.to_bytes(BLOCK_BYTES - 1)
