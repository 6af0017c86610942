"""What the names of folders, lists and files say about the images."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
# Words that say what a folder or list holds, and nothing of a class.
GENERIC = {
    *("image", "images", "img", "imgs", "jpegimages", "photo", "photos", "pic", "pics", "picture", "pictures"),
    *("jpg", "jpeg", "png", "data", "dataset", "set", "split", "files", "list", "labels", "label", "annotations"),
}
PERSON = {"patient", "subject", "participant", "person", "case"}
# With a number, these name a batch of images.
BATCH = {"day", "week", "batch", "part", "fold", "shard", "chunk", "session", "run", "take", "site", "cam", "camera"}
BATCH |= {"video", "clip", "scene", "plate", "slide", "study", "visit", *PERSON}
MASK = {"mask", "masks", "segmentation", "segmentations", "trimap", "trimaps", "gt", "groundtruth", "ground", "truth"}
CAMERA = {"dsc", "dscn", "dscf", "pxl", "dji", "gopr", "mvimg", "screenshot", "frame", "scan", "p", "whatsapp"}


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def split_of(name: str, siblings: Sequence[str] = ()) -> str | None:
    """The split that a name means: `Train`, `training_set`, `val2017`, or `seg_test` beside `seg_train`."""
    part, rest = _split_and_rest(name)
    twins = (_split_and_rest(other) for other in siblings)
    return part if not rest or any(kind not in (None, part) and own == rest for kind, own in twins) else None


def splits_of(names: Collection[str]) -> dict[str, str]:
    """The splits among names that stand together. Beside a validation split, `eval` is the test split."""
    found = {name: part for name in names if (part := split_of(name, list(names)))}
    evals = {name for name in found if is_evaluation(name)}
    others = {part for name, part in found.items() if name not in evals}
    return found | dict.fromkeys(evals, "test") if "val" in others and "test" not in others else found


def is_evaluation(name: str) -> bool:
    return any(word.startswith("eval") for word in words(name))


def mentioned_split(name: str) -> str | None:
    return _split_and_rest(name)[0]


def _split_and_rest(name: str) -> tuple[str | None, list[str]]:
    found = [re.sub(r"(?<=...)(set|data|list|images)$", "", word) for word in words(name) if word not in GENERIC]
    parts = {SPLIT_WORDS[word] for word in found if word in SPLIT_WORDS}
    return parts.pop() if len(parts) == 1 else None, [word for word in found if word not in SPLIT_WORDS]


def is_container(name: str) -> bool:
    """Whether a folder only holds images, as `images`, `batch_2` and `2024-05-01` do."""
    found = set(words(name))
    if not found:
        return bool(re.match(r"(19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d", name))
    if re.fullmatch(r"DCIM|[1-9]\d\d[A-Z_]{5}", name):
        # As cameras name their folders.
        return True
    numbered_batch = found <= GENERIC | BATCH or ("part" in found and bool(found & GENERIC))
    return found <= GENERIC or (numbered_batch and any(map(str.isdigit, name)))


def is_person(name: str) -> bool:
    return is_container(name) and bool(PERSON & set(words(name)))


def is_serial(name: str) -> bool:
    """Whether a name is a record's number, as `OAS1_0001` and `v_Archery_g01_c01` are, and `Boeing 737-300` is not."""
    numbers = re.findall(r"\d+", name)
    counted = any(re.fullmatch(r"0\d+|(?!(19|20)\d\d$)\d{4,}", number) for number in numbers)
    # A class may have its own number before its name, as `001.Boeing_737` has.
    indexed = re.match(r"\d+[\W_]+[^\W\d_]{3}|n\d{8}", name)
    return len(numbers) > 1 and counted and bool(words(name)) and not indexed and not is_container(name)


def is_series(names: Iterable[str]) -> bool:
    """Whether the names differ in their numbers alone."""
    return len({tuple(words(name)) for name in names}) == 1


def labels_in(stems: Sequence[str], known: Sequence[str] = ()) -> list[str | None]:
    """Each file's class, where they are named like `cat.7`, `Maine_Coon_12`, `cat (3)` or `0007_cat`."""
    for pattern in r"(.*?[^\W\d_])[\W_]*\d[\W\d_]*", r"\d+[\W_]+(.*[^\W\d_])":
        found = [match and match[1] for match in (re.fullmatch(pattern, stem) for stem in stems)]
        counts = Counter(label for label in found if label and not set(words(label)) <= GENERIC | CAMERA | BATCH)
        repeated = sum(count for count in counts.values() if count > 1)
        if counts and (counts.keys() <= set(known) or (len(counts) > 1 and repeated >= 0.9 * len(stems))):
            return [label if label in counts else None for label in found]
    return [None] * len(stems)
