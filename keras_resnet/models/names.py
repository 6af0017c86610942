"""What a layer's name says of its place. The names are stable, and weights are matched by them."""

import re

# A block's stage and its number there, both counted from 1.
Place = tuple[int, int]


def block_name(place: Place) -> str:
    return f"stage{place[0]}_block{place[1]}"


def place_of(name: str) -> Place | None:
    match = re.match(r"stage(\d+)_block(\d+)", name)
    return (int(match[1]), int(match[2])) if match else None
