"""The package's registries. mmengine imports this module when it meets a ``mmdet_diou.X`` type."""

from collections.abc import Callable
from typing import Any, TypeVar

from mmdet import registry as mmdet_registry
from mmengine.registry import Registry

SCOPE = 'mmdet_diou'
_SUBPACKAGES = ('datasets', 'engine', 'evaluation', 'models')

ClassT = TypeVar('ClassT', bound=type)


class _PluginRegistry(Registry):
    def __init__(self, name: str, parent: Registry | None = None) -> None:
        super().__init__(name, parent=parent, scope=SCOPE)
        if parent is not None:
            # `get` falls back to the parent's entries, but does not import them.
            parent.import_from_location()
            # A sibling of MMDetection, such as MMYOLO, looks for a scope in the root's children.
            self.root.children[SCOPE] = self

    def get(self, key: str) -> Any:
        # The dump of a pure-Python config names a class by the module that it was imported from.
        # Looking it up by its name keeps saved configs independent of the package's layout.
        module_path, _, name = key.removeprefix(f'{SCOPE}.').rpartition('.')
        if module_path.partition('.')[0] in _SUBPACKAGES:
            for cls in self.module_dict.values():
                if cls.__name__ == name:
                    return cls
        return super().get(key)


class _ModelRegistry(_PluginRegistry):
    def get(self, key: str) -> Any:
        # For a name that is missing here, mmengine returns MMDetection's class. A box loss would
        # then be mistaken for this package's, and train without the guard against encoded deltas.
        if key.isidentifier() and key.endswith('IoULoss') and key not in self.module_dict:
            raise KeyError(f"{SCOPE} has no {key}; for MMDetection's class, drop the prefix")
        return super().get(key)


MODELS = _ModelRegistry('model', parent=mmdet_registry.MODELS)
DATASETS = _PluginRegistry('dataset', parent=mmdet_registry.DATASETS)
METRICS = _PluginRegistry('metric', parent=mmdet_registry.METRICS)
OPTIMIZERS = _PluginRegistry('optimizer', parent=mmdet_registry.OPTIMIZERS)
LOOPS = _PluginRegistry('loop', parent=mmdet_registry.LOOPS)

# The types that `nms=dict(type=...)` can name. An entry is built from the dict's other keys, then
# called with an InstanceData of candidates, and returns the kept ones by descending score.
NMS = _PluginRegistry('nms')


def register_class(registry: Registry) -> Callable[[ClassT], ClassT]:
    """Make a decorator that registers a class as ``mmdet_diou.Name``.

    Through ``patches/bare_names.py``, ``Name`` resolves to it too, unless MMDetection or the user
    registers a class of that name.

    Args:
        registry: One of this package's child registries.

    Returns:
        The class decorator.
    """

    def decorate(cls: ClassT) -> ClassT:
        registry.register_module(module=cls)
        return cls

    return decorate
