"""Renders changes to a config as formatted Python source."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import pairwise
from operator import getitem
from typing import Any

from mmengine.config import Config

from mmdet_diou.tools.errors import Reason, UsageError

from .inspection import KeyPath
from .literals import Expression, has_keyword_keys, render_literal
from .loading import list_custom_imports

_LINE_LENGTH = 100
_INDENT = '    '


class _Stages(dict):
    """The changes to the items of a list in the base config, by index."""


class Overrides:
    """The values that a child config sets on top of its ``_base_``, each with an optional comment.

    Args:
        base_cfg: The config that the child extends.

    Attributes:
        notes: Messages about the overrides, for the user to read once the config is verified.
    """

    def __init__(self, base_cfg: Config) -> None:
        self.base_cfg = base_cfg
        self.notes: list[str] = []
        self._variables: dict[str, Any] = {}
        self._values: dict[Any, Any] = {}
        self._comments: dict[KeyPath, str] = {}

    def __bool__(self) -> bool:
        return bool(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def set_value(self, key_path: KeyPath, value: Any, comment: str = '') -> None:
        """Override one value of the base config.

        Args:
            key_path: The keys and list indices from the root of the config to the value.
            value: A value for ``render_literal``. A dict is merged into the base config's, unless
                it has ``_delete_=True``.
            comment: The text of a comment to render above the key.

        Raises:
            UsageError: If ``value`` contains an object that has no Python source.
        """
        try:
            compile(render_literal(value), '<value>', 'eval')
        except SyntaxError as error:
            raise UsageError(
                Reason.INVALID_OUTPUT,
                f'cannot write {_format_key(key_path)}={render_literal(value)} as Python source; '
                'use only literals in that value of the base config',
            ) from error
        parent = self._values
        for key, child_key in pairwise(key_path):
            parent = parent.setdefault(key, _Stages() if isinstance(child_key, int) else {})
        parent[key_path[-1]] = value
        if comment:
            self._comments[key_path] = comment

    def merge_value(self, key_path: KeyPath, value: Any, comment: str = '') -> None:
        """Like ``set_value``, but keep the sibling keys of a value that is nested in a list item.

        A list item is copied with ``dict(item, key=value)``, which does not merge nested dicts.
        """
        indices = [position for position, key in enumerate(key_path) if isinstance(key, int)]
        if indices and len(key_path) > (depth := indices[0] + 2):
            try:
                container = _get_nested_value(self._values, key_path[:depth])
            except KeyError:
                container = remove_mmdet_scope(_get_nested_value(self.base_cfg, key_path[:depth]))
            _get_nested_value(container, key_path[depth:-1])[key_path[-1]] = value
            key_path, value = key_path[:depth], container
        self.set_value(key_path, value, comment)

    def define_variable(self, name: str, value: Any) -> Expression:
        """Assign ``value`` to ``name`` above all overrides, and return a reference to it."""
        self._variables[name] = value
        return Expression(name, value)

    def get_base_expression(self, key_path: KeyPath) -> Expression:
        """Get a reference to the base config's value at ``key_path``."""
        steps = (f'[{key}]' if isinstance(key, int) else f'.{key}' for key in key_path)
        return Expression(f'_base_{"".join(steps)}', _get_nested_value(self.base_cfg, key_path))

    def find_mismatched_key(self, cfg: Config) -> str | None:
        """Compare a loaded child config with the overrides.

        Args:
            cfg: The child config, merged with its base.

        Returns:
            The dotted key of the first override that ``cfg`` does not have, or ``None``.
        """
        values = self._variables | self._values
        return next(map(_format_key, _iterate_mismatches((), values, cfg._cfg_dict)), None)

    def render_source(self) -> str:
        """Render the overrides as Python source, with one assignment per top-level key."""
        values = _fit_delete_keys(self._variables | self._values, self.base_cfg._cfg_dict)
        assignments = []
        previous_key = ''
        for key, value in values.items():
            if previous_key == key.replace('test_', 'val_') and values[previous_key] == value:
                assignments.append(f'{key} = {previous_key}\n')
            else:
                source = self._render_value((key,), value, '', len(key) + 3)
                assignments.append(f'{self._render_comment((key,), "")}{key} = {source}\n')
            previous_key = key
        return ''.join(assignments)

    def render_import_line(self) -> str:
        """Render the ``custom_imports`` assignment that imports this package.

        Returns:
            One line. It repeats the imports of the base config, because it replaces that list.
        """
        module_names = list(dict.fromkeys([*list_custom_imports(self.base_cfg), 'mmdet_diou']))
        values = dict(custom_imports=dict(imports=module_names))
        value = _fit_delete_keys(values, self.base_cfg._cfg_dict)['custom_imports']
        return f'custom_imports = {render_literal(value)}\n'

    def _render_comment(self, key_path: KeyPath, indent: str) -> str:
        lines = textwrap.wrap(self._comments.get(key_path, ''), _LINE_LENGTH - len(indent) - 2)
        return ''.join(f'{indent}# {line}\n' for line in lines)

    def _render_value(
        self, key_path: KeyPath, value: Any, indent: str, column: int, base_expression: str = ''
    ) -> str:
        """Render ``value`` starting at ``column``; a dict as ``dict(base_expression, ...)``."""
        if isinstance(value, _Stages):
            return self._render_stages(key_path, value, indent)
        if isinstance(value, (list, tuple)) and value:
            return self._render_sequence(key_path, value, indent, column)
        if not isinstance(value, Mapping) or not has_keyword_keys(value):
            return render_literal(value)
        item_indent = indent + _INDENT
        arguments = [('', base_expression)] if base_expression else []  # (comment, source)
        for key, item in sorted(
            value.items(), key=lambda pair: pair[0] not in ('_delete_', 'type')
        ):
            item_path = (*key_path, key)
            source = self._render_value(
                item_path, item, item_indent, len(item_indent) + len(key) + 1
            )
            arguments.append((self._render_comment(item_path, item_indent), f'{key}={source}'))
        single_line = f'dict({", ".join(comment + source for comment, source in arguments)})'
        if '\n' not in single_line and column + len(single_line) < _LINE_LENGTH:
            return single_line
        body = ''.join(f'{comment}{item_indent}{source},\n' for comment, source in arguments)
        return f'dict(\n{body}{indent})'

    def _render_sequence(
        self, key_path: KeyPath, items: list | tuple, indent: str, column: int
    ) -> str:
        """Render a sequence on one line, or else with one dict or several scalars per line."""
        single_line = render_literal(items)
        if column + len(single_line) < _LINE_LENGTH:
            return single_line
        item_indent = indent + _INDENT
        lines: list[str] = []
        for index, item in enumerate(items):
            source = self._render_value((*key_path, index), item, item_indent, len(item_indent))
            is_scalar = not isinstance(item, (Mapping, list, tuple))
            if lines and is_scalar and len(f'{lines[-1]} {source},') <= _LINE_LENGTH:
                lines[-1] += f' {source},'
            else:
                lines.append(f'{item_indent}{source},')
        return '\n'.join([single_line[0], *lines, indent + single_line[-1]])

    def _render_stages(self, key_path: KeyPath, changes: Mapping[int, Any], indent: str) -> str:
        """Render a list whose items copy those of ``_base_``, as MMEngine does not merge lists."""
        base_stages = self.get_base_expression(key_path)
        stage_inds = range(len(base_stages.value))
        list_expression = base_stages.source
        item_indent = indent + _INDENT

        def render_stage(index: int, base_expression: str) -> str:
            if index not in changes:
                return base_expression
            return self._render_value(
                (*key_path, index), changes[index], item_indent, len(item_indent), base_expression
            )

        if all(changes.get(index) == changes.get(0) for index in stage_inds):
            lines = [render_stage(0, 'stage'), f'for stage in {list_expression}']
        else:
            lines = [render_stage(i, f'{list_expression}[{i}]') + ',' for i in stage_inds]
        body = ''.join(f'{item_indent}{line}\n' for line in lines)
        return f'[\n{body}{indent}]'


def remove_mmdet_scope(value: Any) -> Any:
    """Copy a config value without the ``_scope_`` keys that MMEngine adds for ``mmdet::`` bases."""
    if isinstance(value, Mapping):
        return {
            key: remove_mmdet_scope(item)
            for key, item in value.items()
            if key != '_scope_' or item not in (None, 'mmdet')
        }
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(remove_mmdet_scope, value))
    return value


def _get_nested_value(container: Any, key_path: KeyPath) -> Any:
    return reduce(getitem, key_path, container)


def _format_key(key_path: KeyPath) -> str:
    return '.'.join(map(str, key_path))


def _fit_delete_keys(values: Mapping, base_values: Mapping) -> dict:
    """Copy ``values``, with ``_delete_`` in exactly those dicts in which MMEngine needs it.

    MMEngine rejects a dict in place of ``None`` without that key, and leaves the key in the config
    if the base has no value to delete.
    """
    result = dict(values)
    for key, value in values.items():
        if not isinstance(value, Mapping) or isinstance(value, _Stages):
            continue
        if key not in base_values:
            result[key] = {name: item for name, item in value.items() if name != '_delete_'}
        elif not isinstance(base_values[key], Mapping):
            result[key] = {'_delete_': True, **value}
        elif not value.get('_delete_'):
            result[key] = _fit_delete_keys(value, base_values[key])
    return result


def _iterate_mismatches(
    key_path: KeyPath, expected: Any, actual: Any, is_merged: bool = True
) -> Iterator[KeyPath]:
    """Yield the key paths at which ``actual`` differs. Only a merged dict may have more keys."""
    if isinstance(expected, Expression):
        expected, actual = remove_mmdet_scope(expected.value), remove_mmdet_scope(actual)
    if isinstance(expected, _Stages) and isinstance(actual, list):
        actual = dict(enumerate(actual))
    if not isinstance(expected, Mapping) or not isinstance(actual, Mapping):
        if not _is_equal(expected, actual):
            yield key_path
        return
    is_merged = is_merged and not expected.get('_delete_')
    expected_keys = [key for key in expected if key != '_delete_']
    for key in expected_keys:
        if key in actual:
            yield from _iterate_mismatches((*key_path, key), expected[key], actual[key], is_merged)
        else:
            yield *key_path, key
    for key in actual:
        if key == '_delete_' or not (is_merged or key in expected_keys or key == '_scope_'):
            yield *key_path, key


def _is_equal(expected: Any, actual: Any) -> bool:
    # The comparison of the source lets NaN equal itself.
    return render_literal(expected) == render_literal(actual) or expected == actual
