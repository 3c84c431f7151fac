"""Image and category ids, which files write as integers, floats or strings."""

from __future__ import annotations

import re
from collections.abc import Iterable

Id = int | float | str

_INTEGER_PATTERN = re.compile(r'\s*([+-]?\d{1,100})(\.0*)?\s*')


class IdIndex(dict[Id, int]):
    """The position of each declared id, which also finds ``3`` for ``'3'`` and the reverse.

    An exact match takes precedence. Indexing raises a ``KeyError`` for an id that matches no
    declared id, or several.

    Args:
        ids: The distinct declared ids, in order.
    """

    def __init__(self, ids: Iterable[Id]) -> None:
        super().__init__((declared_id, index) for index, declared_id in enumerate(ids))
        self._inds_by_normalized_id: dict[Id, list[int]] = {}
        for declared_id, index in self.items():
            self._inds_by_normalized_id.setdefault(_normalize_id(declared_id), []).append(index)

    def __missing__(self, key: Id) -> int:
        inds = self._inds_by_normalized_id.get(_normalize_id(key), [])
        if len(inds) != 1:
            raise KeyError(key)
        return inds[0]


def get_id_sort_key(image_id: Id) -> tuple[bool, Id]:
    """Get a key that sorts ids of mixed types: numbers first, also quoted ones, then strings."""
    normalized_id = _normalize_id(image_id)
    return isinstance(normalized_id, str), normalized_id


def _normalize_id(value: Id) -> Id:
    match = _INTEGER_PATTERN.fullmatch(value) if isinstance(value, str) else None
    return int(match[1]) if match else value
