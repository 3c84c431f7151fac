"""Renders config values as Python source."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from keyword import iskeyword
from typing import Any


@dataclass(frozen=True)
class Expression:
    """Python source that stands for a value in a config, such as a variable's name.

    Attributes:
        source: The expression.
        value: The value that it must evaluate to.
    """

    source: str
    value: Any


def render_literal(value: Any) -> str:
    """Render a config value as one line of Python source.

    Args:
        value: Any nesting of dicts, lists, tuples and sets, with floats and with values whose
            ``repr`` is Python source.

    Returns:
        An expression that evaluates to ``value`` in a config file.
    """
    if isinstance(value, Expression):
        return value.source
    if isinstance(value, Mapping):
        if has_keyword_keys(value):
            arguments = (f'{key}={render_literal(item)}' for key, item in value.items())
            return f'dict({", ".join(arguments)})'
        pairs = (f'{render_literal(key)}: {render_literal(item)}' for key, item in value.items())
        return f'{{{", ".join(pairs)}}}'
    if isinstance(value, (list, tuple, set)):
        items = ', '.join(map(render_literal, value))
        if isinstance(value, tuple):
            return f'({items},)' if len(value) == 1 else f'({items})'
        return f'[{items}]' if isinstance(value, list) else f'set([{items}])'
    if isinstance(value, float):  # the conversion drops the type from the `repr` of a NumPy float
        return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
    # MMEngine substitutes `{{ ... }}` before Python parses a config, even inside a string.
    return repr(value).replace('{', r'\x7b') if isinstance(value, (str, bytes)) else repr(value)


def has_keyword_keys(mapping: Mapping) -> bool:
    """Check whether every key of ``mapping`` can be written as in ``dict(key=value)``."""
    return all(
        isinstance(key, str) and key.isascii() and key.isidentifier() and not iskeyword(key)
        for key in mapping
    )
