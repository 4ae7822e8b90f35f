"""Rows of named numbers, and their arithmetic."""

import inspect
import operator
from collections import namedtuple
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform


@dataclass_transform(frozen_default=True)
class Quantities(tuple[float, ...]):
    """A named tuple of numbers that can be extended: a subclass joins the fields of its bases."""

    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        defaults = {name: getattr(cls, name) for name in inspect.get_annotations(cls)}
        for base in cls.__bases__:
            defaults |= getattr(base, "_field_defaults", {})
        row = namedtuple(cls.__name__, defaults, defaults=defaults.values())  # type: ignore[misc]
        for name in (*defaults, "__new__", "__repr__", "_fields", "_field_defaults"):
            setattr(cls, name, vars(row)[name])

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    if TYPE_CHECKING:

        @classmethod
        def _make(cls, values: Iterable[float]) -> Self: ...
    else:
        _make = classmethod(tuple.__new__)  # the same, without a call in Python

    def _asdict(self) -> dict[str, float]:
        return dict(zip(self._fields, self, strict=True))

    def _replace(self, **values: float) -> Self:
        return type(self)(**self._asdict() | values)


KeyT = TypeVar("KeyT")
RowT = TypeVar("RowT", bound=Quantities)

# The rows that these functions take end with a peak, of which the greatest counts.


def add(left: RowT, right: RowT) -> RowT:
    """Return the sum of two rows."""
    return left._make((*map(operator.add, left[:-1], right), max(left[-1], right[-1])))


def subtract(left: RowT, right: RowT) -> RowT:
    """Return what turns `right` into `left` when added."""
    return left._make((*map(operator.sub, left[:-1], right), left[-1]))


def add_all(rows: list[RowT]) -> RowT:
    """Return the sum of one row or more."""
    if len(rows) == 1:
        return rows[0]
    *columns, peaks = zip(*rows, strict=True)
    return rows[0]._make((*map(sum, columns), max(peaks)))


def merge(entries: Iterable[tuple[KeyT, RowT]]) -> dict[KeyT, RowT]:
    """Return the sum for each key."""
    parts: dict[KeyT, list[RowT]] = {}
    for key, row in entries:
        parts.setdefault(key, []).append(row)
    return {key: add_all(same) for key, same in parts.items()}
