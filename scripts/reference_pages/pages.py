"""Collects the content of the generated pages, and renders their templates."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import griffe
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from mmdet_diou.patches.table import PATCHES

# The modules whose `__all__` is the public API. An object is listed under the first that has it.
PUBLIC_MODULES = ('ops', 'models', 'datasets', 'evaluation', 'engine', '')
_CALL_METHODS = ('forward', '__call__', 'from_features', 'from_maps')


class ApiEntry(NamedTuple):
    """A public function, class or method.

    Attributes:
        name: The name, qualified by its class for a method.
        member: The object itself.
        parameters: The parameters, without annotations or ``self``.
        sections: The parsed docstring.
    """

    name: str
    member: Callable
    parameters: list[inspect.Parameter]
    sections: list[griffe.DocstringSection]


def collect_api_entries() -> dict[str, list[ApiEntry]]:
    """Collect the public API.

    Returns:
        The entries of each public module, by its import path.
    """
    entries_by_module: dict[str, list[ApiEntry]] = {}
    seen = set()
    for module_name in PUBLIC_MODULES:
        module = import_module(f'mmdet_diou.{module_name}'.rstrip('.'))
        entries = entries_by_module[module.__name__] = []
        for name in sorted(module.__all__, key=str.lower):
            member = getattr(module, name)
            if callable(member) and member not in seen:
                seen.add(member)
                entries += _describe_member(name, member)
    return entries_by_module


def render_api_page() -> str:
    """Render docs/api.md."""
    return _render_template('api.md.jinja', modules=collect_api_entries())


def render_patches_page() -> str:
    """Render docs/patches.md."""
    groups = [list(group) for _, group in groupby(PATCHES, lambda patch: patch.replacement)]
    return _render_template('patches.md.jinja', groups=groups, count=len(PATCHES))


def _describe_member(name: str, member: Callable) -> Iterator[ApiEntry]:
    yield _describe_callable(name, member)
    for method_name in _CALL_METHODS if inspect.isclass(member) else ():
        method = vars(member).get(method_name)
        if method is not None and method.__doc__:
            yield _describe_callable(f'{name}.{method_name}', method)


def _describe_callable(name: str, member: Callable) -> ApiEntry:
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(member).parameters.values()
        if parameter.name != 'self'
    ]
    text = inspect.cleandoc(member.__doc__ or '').replace('``', '`')
    sections = griffe.parse_google(
        griffe.Docstring(text),
        returns_multiple_items=False,
        returns_named_value=False,
        warnings=False,
    )
    return ApiEntry(name, member, parameters, sections)


def _render_template(name: str, **context: object) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters['signature'] = inspect.Signature
    return environment.get_template(name).render(context)
