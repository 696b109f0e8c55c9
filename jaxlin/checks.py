"""The base class of the option dataclasses, which validate and normalize their fields on construction."""

import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, Self

from jaxlin.errors import InputError, format_items

MAX_TRIALS = 10_000
OBJECT_OPTIONS = ("loss", "optimizer")
COUNT_OPTIONS = ("devices", "batch_size", "steps", "max_passes", "image_size", "seeds", "filters")
POSITIVE_OPTIONS = (*COUNT_OPTIONS, "delta", "memory_gb", "tol")

# A tuple of choices, `bool`, `int`, `float`, `str`, `list` for several numbers, or `set` for several names.
type OptionKind = tuple[str, ...] | type


def define_option(default: object, kind: OptionKind, help_text: str) -> Any:
    """Returns a dataclass field with the metadata that validation and the command-line flags use."""
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help_text})


def check_input(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


def parse_number[Number: (int, float)](name: str, value: Any, number_type: type[Number]) -> Number:
    """Converts the value of the option `name` to a finite, non-negative `number_type`."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a number, not {value!r}") from None
    check_input(math.isfinite(number) and number >= 0, f"{name} must be finite and not negative, not {value}")
    check_input(number_type is float or number.is_integer(), f"{name} must be a whole number, not {value}")
    if number_type is int and isinstance(value, numbers.Integral):
        return int(value)  # A float would round a large seed.
    return number_type(number)


def _is_custom_object(name: str, value: object) -> bool:
    """In the Python API, some options also accept an object, which is validated where it is used."""
    if name == "folds":
        return not isinstance(value, str | numbers.Number)
    if name == "class_weight":
        return isinstance(value, Mapping)
    return name in OBJECT_OPTIONS and not isinstance(value, str)


def _normalize_value(name: str, value: Any, kind: OptionKind) -> object:
    if _is_custom_object(name, value):
        return list(value) if isinstance(value, Iterator) else value
    if isinstance(kind, tuple):
        is_valid_choice = isinstance(value, str) and value in kind
        check_input(is_valid_choice, f"{name} must be one of {', '.join(kind)}, not {value!r}")
        return value
    if kind is bool:
        check_input(value in (True, False), f"{name} must be True or False, not {value!r}")
        return bool(value)
    if kind is str:
        return str(value)
    if kind in (list, set):
        is_collection = not isinstance(value, str) and getattr(value, "ndim", hasattr(value, "__iter__"))
        values = value if is_collection else [value]
        if kind is set:
            return tuple(map(str, values))
        grid = tuple(dict.fromkeys(parse_number(name, item, float) for item in values))
        check_input(0 < len(grid) <= MAX_TRIALS, f"{name} takes 1 to {MAX_TRIALS} values, not {len(grid)}")
        return grid
    return parse_number(name, value, kind)


@dataclasses.dataclass(frozen=True)
class ValidatedOptions:
    """Validates and normalizes every field. A value of None selects the field's default."""

    memory_gb: float | None = define_option(None, float, "The memory budget in GB for data and concurrent trials.")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            value = field.default if value is None else _normalize_value(field.name, value, field.metadata["kind"])
            check_input(field.name not in POSITIVE_OPTIONS or value != 0, f"{field.name} must be above 0")
            object.__setattr__(self, field.name, value)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Like the constructor, but an unknown keyword raises an InputError that lists the valid names."""
        valid_names = [field.name for field in dataclasses.fields(cls)]
        if unknown_names := sorted(keywords.keys() - valid_names):
            names = format_items(unknown_names)
            raise InputError(f"{names} is no option here; the options are {', '.join(valid_names)}")
        return cls(**keywords)
