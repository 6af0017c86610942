"""Numbers to predict in a list's cells, as spreadsheets and people write them."""

import math
import re
from collections.abc import Collection, Sequence

from keras_resnet.errors import UserError

# A column with more distinct values than this may hold measurements.
FEW_NUMBERS = 10
# A currency, the digits with their marks, and a unit such as % or kg.
AMOUNT = re.compile(r"([$€£]?)\s*([-+]?[\d.,]*\d(?:[eE][-+]?\d+)?)\s*([^\d.,]*)")
THOUSANDS = {
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"),
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"),
}
# A column with this share of numbers is one of numbers, and its other cells are slips.
NEARLY_ALL = 0.8


def _amounts(cells: Collection[str]) -> dict[str, re.Match[str]]:
    return {cell: found for cell in cells if (found := AMOUNT.fullmatch(cell.replace("\N{MINUS SIGN}", "-")))}


def are_numbers(cells: Collection[str]) -> bool:
    """`cells` are a column's distinct values. A few amounts such as 5mg and 10mg are names."""
    amounts = [each for each in _amounts(cells).values() if len(cells) > FEW_NUMBERS or not (each[1] or each[3])]
    return bool(cells) and len(amounts) >= NEARLY_ALL * len(cells) and len({each[3] for each in amounts}) <= 2


def are_label_lists(cells: Collection[str]) -> bool:
    """Whether cells such as 1,4 list the numbered labels that other cells hold alone."""
    lists = [cell.split(",") for cell in cells if re.fullmatch(r"\d+(,\d+)+", cell)]
    pairs = [row for row in lists if len(row) == 2 and set(row) <= set(cells) and int(row[0]) < int(row[1])]
    longer = [row for row in lists if len(row) > 2 and not THOUSANDS[","].fullmatch(",".join(row))]
    halves = len(lists) > 1 and all(row[1:] == ["5"] for row in lists)
    return not halves and 2 * (len(pairs) + len(longer)) > len(lists)


def are_decimals(cells: Collection[str]) -> bool:
    if not are_numbers(cells) or are_label_lists(cells):
        return False
    # The marks of 1,250,000 are not for decimals.
    digits = (each[2].replace(",", "") if each[2].count(",") > 1 else each[2] for each in _amounts(cells).values())
    return any(re.search(r"[.,]\d*[1-9]|[eE]-", each) for each in digits)


def which_task(subject: str, numbers: Sequence[float]) -> str:
    return (
        f"{subject} whole numbers from {min(numbers):g} to {max(numbers):g}. Give --task regress to predict them as "
        f"amounts, or --task classify if they are {len(numbers)} classes."
    )


def parse_numbers(cells: Collection[str], where: str) -> dict[str, float]:
    """The value of each of a column's distinct cells. All share one decimal mark and one unit."""
    amounts = _amounts(cells)
    # A zero needs no unit.
    units = sorted({each[1] + each[3] or "none" for each in amounts.values() if each[2].strip("0.,")})
    if len(units) > 1:
        raise UserError(f"{where} mixes the units {units[0]} and {units[1]}. Write all its numbers in one.")
    thousands, values = _thousands_mark(sorted(each[2] for each in amounts.values()), where), {}
    for cell in cells:
        digits = amounts[cell][2] if cell in amounts else ""
        digits = digits.replace(thousands, "") if thousands and THOUSANDS[thousands].fullmatch(digits) else digits
        try:
            values[cell] = float(digits.replace(",", "."))
        except ValueError:
            values[cell] = math.nan
        if not math.isfinite(values[cell]):
            raise UserError(f"{where} has {cell!r}, which is no number. Mend it, or leave the cell empty.")
    return values


def _thousands_mark(numbers: Sequence[str], where: str) -> str | None:
    """Only a number with two marks, such as 1,250.5, shows that a column groups thousands."""
    grouped = {mark: list(filter(pattern.fullmatch, numbers)) for mark, pattern in THOUSANDS.items()}
    for mark, found in grouped.items():
        if any(each.count(",") + each.count(".") > 1 for each in found):
            return mark
    commas = [each for each in numbers if "," in each]
    if commas and (doubtful := commas if commas == grouped[","] else grouped["."]):
        raise UserError(
            f"{where} has {doubtful[0]}, whose mark could be for decimals or thousands. "
            "Write all decimals with a point, and thousands with no mark."
        )
    return None
