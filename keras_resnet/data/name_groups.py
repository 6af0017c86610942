"""What files' names say of where their images came from. Each rule gives a key for each name, or "" for none."""

import re
from collections import Counter
from collections.abc import Sequence

_GAP = r"[-_. ]+"
_CHANGE = (
    r"(aug(ment(ed|ation)?)?|[hv]?flip(ped)?|mirror(ed)?|rot(ated?|ation)?|crop(ped)?|tile|patch|blur(red)?|nois[ey]"
    r"|bright(ness|er)?|dark(er)?|contrast|zoom(ed)?|shift(ed)?|shear(ed)?|scaled|resized|gr[ae]y|copy|orig(inal)?)"
)
_DETAIL = r"([-_ ]?(\d+(?!\d)|deg|[hvxy]|lr|ud|tb|horizontal|vertical))"
_EXTENSION = r"[._](jpe?g|png|bmp|webp|tiff?|gif|heic)"
_VERSION = re.compile(rf"(({_EXTENSION})?(\.rf\.[0-9a-z]{{8,}}|{_GAP}{_CHANGE}{_DETAIL}{{0,3}}))+$|^({_CHANGE}{_GAP})+")
_FRAME = re.compile(
    r"(?P<clip>.*?)[-_. ]*(frame|(?<![a-z])(frm|slice))[-_. #]*(?P<number>\d+)(?![\d.]*[a-z]{2}).*"
    r"|(?P<video>.*[._](mp4|avi|mov|mkv|webm|mpe?g|m4v|wmv)|(.*[^a-z])?(video|vid|clip|seq|sequence|movie)[-_ ]?\d+)"
    r"[-_. #]+[a-z=]*[-_]?(?P<time>\d[\d._-]*)"
)
_SERIAL = re.compile(r"(?P<source>.*\d.*?)[-_. ]+[a-z]?\d+")
# Bare serial numbers count only where many sources share the images. A few are cameras, years or batches.
LEAST_SOURCES, LARGEST_SOURCE = 10, 0.2
MOST_VERSIONS = 10


def originals(names: Sequence[str], classes: Sequence[object]) -> list[str]:
    """The photo of which each is a version, as with x_jpg.rf.HASH.jpg or x_flip.jpg. Each class may have its own x."""
    keys = [f"{own} {_original(name)}" for own, name in zip(classes, names, strict=True)]
    plain = {key for key, name in zip(keys, names, strict=True) if _original(name) == _stem(name)}
    changed = Counter(key for key, name in zip(keys, names, strict=True) if _original(name) != _stem(name))
    # In apple_rot_57.jpg a bare word names a kind of photo, and the number counts those.
    kinds = {key for key, name in zip(keys, names, strict=True) if not re.search(r"\d", _original(name))} - plain
    return [key if changed[key] and (key not in kinds or changed[key] <= MOST_VERSIONS) else "" for key in keys]


def clips(names: Sequence[str]) -> list[str]:
    """The clip of which each is a frame, as with walk_frame_0012.jpg, walk_mp4-12.jpg or video3_0012.jpg."""
    found = [_FRAME.fullmatch(_original(name)) for name in names]
    return _by_folder(names, [each and (each["clip"] or each["video"] or "") for each in found])


def frame_number(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", _original(name))]


def sources(names: Sequence[str]) -> list[str]:
    """The id before a serial number, as with 0016E5_00390.jpg or p12-3.jpg."""
    found = [_SERIAL.fullmatch(_original(name)) for name in names]
    keys = _by_folder(names, [each and each["source"] for each in found])
    sizes = Counter(key for key, _ in set(zip(keys, map(_original, names), strict=True)) if key)
    shared = [size for size in sizes.values() if size > 1]
    return keys if len(shared) >= LEAST_SOURCES and max(shared) <= LARGEST_SOURCE * len(names) else [""] * len(names)


def _by_folder(names: Sequence[str], keys: Sequence[str | None]) -> list[str]:
    """One source may be filed under several classes. If a name is in two folders, though, each numbers its own."""
    folders = [name.rpartition("/")[0] for name in names]
    places = {(key, _original(name), folder) for key, name, folder in zip(keys, names, folders, strict=True) if key}
    repeated = {key for (key, _), count in Counter(place[:2] for place in places).items() if count > 1} | {""}
    return [
        "" if key is None else f"{folder}/{key}" if key in repeated else key
        for key, folder in zip(keys, folders, strict=True)
    ]


def _stem(name: str) -> str:
    return re.sub(r"\.[a-z]\w{1,3}$", "", name.rpartition("/")[2].lower())


def _original(name: str) -> str:
    return _VERSION.sub("", _stem(name))
