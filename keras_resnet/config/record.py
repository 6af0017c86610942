"""The base of every record: frozen, strict about names, and clear when it refuses."""

import difflib
from collections.abc import Container, Mapping
from typing import Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from keras_resnet.errors import UserError


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.replace(";", ",").split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


CommaList = BeforeValidator(_as_list)
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def _distinct(problems: list[Any]) -> list[Any]:
    """The first for each field. A union reports one for each of its members."""
    return list({problem["loc"][:1]: problem for problem in reversed(problems)}.values())[::-1]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Validate values from a user."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise UserError(" ".join(cls._explain(problem) for problem in _distinct(error.errors()))) from None

    def replace(self, **changes: Any) -> Self:
        return self.of({**dict(self), **changes})

    def given(self, part: type["Record"]) -> dict[str, Any]:
        """The values that are set here among the fields of `part`."""
        return {name: value for name, value in self if name in part.model_fields and value is not None}

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        # After the field's name come positions, and the members of a union that were tried.
        name = ".".join(part for part in problem["loc"] if isinstance(part, str) and part.isidentifier())
        if problem["type"] == "extra_forbidden":
            close = difflib.get_close_matches(name, cls.model_fields, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The settings are: {', '.join(cls.model_fields)}."
            return f"Unknown setting {name!r}. {hint}"
        if problem["type"] == "missing":
            return f"The setting {name!r} is required."
        return f"Invalid {name} {problem['input']!r}: {problem['msg'].removeprefix('Value error, ')}."


def _shown(value: Any) -> str:
    return "not set" if value is None else str(value)[-80:]


def differences(
    old: Mapping[str, Any],
    new: Mapping[str, Any],
    wording: str = "{name} was {before} and is now {after}",
    only: Container[str] | None = None,
) -> list[str]:
    """Name each value that differs between two dumped records."""
    found = []
    for name in (name for name in {**old, **new} if only is None or name in only):
        before, after = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            found += differences(before, after, wording)
        elif before != after:
            found.append(wording.format(name=name, before=_shown(before), after=_shown(after)))
    return found
