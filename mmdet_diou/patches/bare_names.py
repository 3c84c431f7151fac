"""Resolves a class of this package without its prefix, where no other class has that name.

An entry in MMDetection's registry would hide a class of that name in mmengine's root registry, and
make a later ``register_module`` of that name fail.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mmengine.registry import Registry

from mmdet_diou.registry import SCOPE


def resolve_bare_name(original: Callable, registry: Registry, key: str) -> Any:
    """Run ``Registry.get``, falling back to this package in MMDetection's registries and below.

    Returns:
        The class that ``key`` names, or ``None``.
    """
    return _find_fallback_class(registry, key) or original(registry, key)


def exclude_bare_name(original: Callable, registry: Registry, key: str) -> bool:
    """Run ``Registry.__contains__``, for which a name that only falls back is still available."""
    return _find_fallback_class(registry, key) is None and original(registry, key)


def _find_fallback_class(registry: Registry, key: str) -> type | None:
    """Find this package's class of the bare name ``key``, unless another class has that name."""
    if not isinstance(key, str):
        return None
    name = key.removeprefix(f'{registry.scope}.')
    searched_registries = _list_registry_and_ancestors(registry)
    plugin_class = _find_plugin_class(searched_registries, name)
    if plugin_class is None:
        return None
    registry.import_from_location()
    is_taken = any(name in searched.module_dict for searched in searched_registries)
    return None if is_taken else plugin_class


def _list_registry_and_ancestors(registry: Registry) -> list[Registry]:
    registries = [registry]
    while registries[-1].parent is not None:
        registries.append(registries[-1].parent)
    return registries


def _find_plugin_class(registries: list[Registry], name: str) -> type | None:
    for registry in registries:
        plugin_registry = registry.children.get(SCOPE)
        # The root lists the same child, but only to resolve prefixed names.
        if plugin_registry is not None and plugin_registry.parent is registry:
            return plugin_registry.module_dict.get(name)
    return None
