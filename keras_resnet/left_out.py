"""The files that were left out of DATA, counted by cause."""

import re
from collections.abc import Mapping, Sequence

SHOWN_NAMES = 3
# A stored reason can name a size, a decoder's message or another file. Its cause is the same without them.
CAUSES = {
    r"cut or damaged": "cut or damaged",
    r"a copy of ": "a copy of an image in another split",
    r"in one group with ": "in one group with an image in another split",
    r"(\d+x\d+ pixels is )?past the limit": "past the limit of pixels",
    r"has \d+ ": "a TIFF with extra bands or pages",
    r"\d+ images in no split": "a folder of images in no split, class folder or list",
    r"\d+ images without annotations": "a folder of images without annotations",
}


def some_of(names: Sequence[str], shown: int = SHOWN_NAMES) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if names[shown:] else "")


def by_cause(left_out: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Each cause's names and reasons, the commonest cause first."""
    groups: dict[str, dict[str, str]] = {}
    for name, reason in left_out.items():
        cause = next((cause for start, cause in CAUSES.items() if re.match(start, reason)), reason)
        groups.setdefault(cause, {})[name] = reason
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def describe_left_out(left_out: Mapping[str, str]) -> list[str]:
    """A line for each cause, with a few names."""
    lines = []
    for cause, reasons in by_cause(left_out).items():
        names = list(reasons)
        if len(names) == 1:
            lines.append(f"Left out {names[0]}: {reasons[names[0]]}")
        else:
            lines.append(f"Left out {len(names):,} ({cause}): {some_of(names)}")
    return lines
