"""Finds the components of a detector in its config, without building the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from inspect import Parameter, signature
from typing import Any, NamedTuple

from mmdet.models import RPN
from mmdet.registry import MODELS
from mmdet.utils import ConfigType
from mmengine.config import Config
from mmengine.registry import Registry

from mmdet_diou.models.head_capabilities import NO_NMS_REASON, get_head_capabilities
from mmdet_diou.tools.errors import Reason, UsageError

KeyPath = tuple[str | int, ...]
CUSTOM_IMPORTS_HINT = (
    "if a module of yours registers it, add custom_imports = dict(imports=['MODULE']) to the "
    'config, and the directory of that module to PYTHONPATH'
)


class ConfigNode(NamedTuple):
    """A dict inside a config, with its location.

    Attributes:
        key_path: The keys and list indices from the root of the config to the dict.
        cfg: The dict.
        parent_scope: The nearest ``_scope_`` above the dict, if any.
    """

    key_path: KeyPath
    cfg: ConfigType
    parent_scope: str | None = None

    @property
    def scope(self) -> str | None:
        """The registry scope in which the node is built, or ``None`` for the default scope."""
        return self.cfg.get('_scope_') or self.parent_scope

    @property
    def cls(self) -> type:
        """The class that the node's ``type`` names.

        Raises:
            UsageError: If ``type`` is neither a class nor a name in the model registry.
        """
        node_type = self.cfg.get('type')
        try:
            with MODELS.switch_scope_and_registry(self.scope) as registry:
                node_class = registry.get(node_type) if isinstance(node_type, str) else node_type
        except KeyError as error:
            raise UsageError(
                Reason.UNKNOWN_TYPE, f'{self.key}.type={node_type!r}: {error.args[0]}'
            ) from error
        if not isinstance(node_class, type):
            raise UsageError(
                Reason.UNKNOWN_TYPE,
                f'{self.key}.type={node_type!r} is not a registered class; {CUSTOM_IMPORTS_HINT}',
            )
        return node_class

    @property
    def key(self) -> str:
        """The key path in the dotted notation of ``--cfg-options``."""
        return '.'.join(map(str, self.key_path))

    def format_type(self) -> str:
        """Format the node for an error message, as in ``model.bbox_head.type='RetinaHead'``."""
        return f'{self.key}.type={self.cls.__name__!r}'

    def get_children(self, name: str) -> list[ConfigNode]:
        """Get the nodes under one key, or under the constructor's default for it.

        Args:
            name: A key of this node.

        Returns:
            One node for a dict, a node per item for a list (such as the stages of a cascade), and
            no node for any other value.
        """
        value = self.get_option(name) if 'type' in self.cfg else self.cfg.get(name)
        key_path = (*self.key_path, name)
        if isinstance(value, (list, tuple)):
            return [
                ConfigNode((*key_path, index), item, self.scope) for index, item in enumerate(value)
            ]
        return [ConfigNode(key_path, value, self.scope)] if isinstance(value, Mapping) else []

    def iterate_nodes(self) -> Iterator[ConfigNode]:
        """Yield this node and every dict below it, also those in nested lists."""
        yield self
        for key, value in self.cfg.items():
            yield from self._iterate_value_nodes((*self.key_path, key), value)

    def _iterate_value_nodes(self, key_path: KeyPath, value: Any) -> Iterator[ConfigNode]:
        if isinstance(value, Mapping):
            yield from ConfigNode(key_path, value, self.scope).iterate_nodes()
        elif isinstance(value, (list, tuple)):
            for index, item in enumerate(value):
                yield from self._iterate_value_nodes((*key_path, index), item)

    def get_option(self, name: str) -> Any:
        """Get the value that the node's constructor would use for an argument.

        Args:
            name: The name of the argument.

        Returns:
            The value in the config, or else the default in the nearest class that declares the
            argument, or else ``None``.
        """
        if name in self.cfg:
            return self.cfg[name]
        for cls in self.cls.__mro__[:-1]:
            parameter = signature(cls.__init__).parameters.get(name)  # type: ignore[misc]
            if parameter is not None:
                return None if parameter.default is Parameter.empty else parameter.default
        return None


def get_type_name(cfg: ConfigType) -> str:
    """Get the ``type`` of a dict without its scope prefix, or ``''`` if it has none."""
    node_type = cfg.get('type', '')
    return str(getattr(node_type, '__name__', node_type)).rpartition('.')[2]


def list_metric_cfgs(evaluator: ConfigType | list | None) -> list[ConfigType]:
    """List the metric dicts of one metric, a list of them, or an ``Evaluator`` dict, uncopied."""
    metrics = evaluator.get('metrics', evaluator) if isinstance(evaluator, Mapping) else evaluator
    if not metrics:
        return []
    return [metrics] if isinstance(metrics, Mapping) else list(metrics)


def list_class_names(cfg: ConfigType, registry: Registry) -> list[str]:
    """List the names of the class that a dict's ``type`` names, and of its base classes.

    Downstream packages have their own versions of MMDetection's classes, under the same names.

    Args:
        cfg: A dict with a ``type``.
        registry: The registry in which to look up the type.

    Returns:
        The names in method resolution order, or only the name of an unregistered type.
    """
    with registry.switch_scope_and_registry(cfg.get('_scope_')) as scoped_registry:
        cls = scoped_registry.get(cfg['type']) if isinstance(cfg['type'], str) else cfg['type']
    return [base.__name__ for base in getattr(cls, '__mro__', ())] or [get_type_name(cfg)]


def find_detector(cfg: Config) -> ConfigNode:
    """Find the detector of a config.

    Args:
        cfg: A config with a ``model``.

    Returns:
        ``model.detector`` for a tracker or a teacher-student model, and ``model`` otherwise.
    """
    model = ConfigNode(('model',), cfg['model'])
    wrapped_cfg = model.cfg.get('detector')
    if isinstance(wrapped_cfg, Mapping) and 'type' in wrapped_cfg:
        return ConfigNode(('model', 'detector'), wrapped_cfg, model.scope)
    return model


def find_output_head(detector: ConfigNode) -> ConfigNode:
    """Find the head that produces a detector's predictions.

    Args:
        detector: The node of the detector.

    Returns:
        The RoI head if there is one, and otherwise the dense head.

    Raises:
        UsageError: If the detector has no head.
    """
    for name in ('roi_head', 'bbox_head', 'rpn_head', 'mask_head', 'panoptic_head'):
        if isinstance(detector.cfg.get(name), Mapping):
            return detector.get_children(name)[0]
    raise UsageError(Reason.NO_DETECTOR, f'{detector.format_type()} has no detection head')


def find_box_heads(detector: ConfigNode) -> list[ConfigNode]:
    """Find the heads that regress a detector's final boxes.

    Args:
        detector: The node of the detector.

    Returns:
        One head, or one per stage of a cascade. Empty for a RoI head without a ``bbox_head``.

    Raises:
        UsageError: If the detector has no head.
    """
    output_head = find_output_head(detector)
    if output_head.key_path[-1] == 'roi_head':
        return output_head.get_children('bbox_head')
    return output_head.get_children('stages') or [output_head]


def find_nms_test_cfg(detector: ConfigNode) -> ConfigNode:
    """Find the node whose ``nms`` selects a detector's final boxes.

    Args:
        detector: The node of the detector.

    Returns:
        ``test_cfg.rcnn`` for a two-stage detector, ``test_cfg.rpn`` for a standalone RPN, and
        ``test_cfg`` otherwise.

    Raises:
        UsageError: If the detector has no head, runs no NMS, or has a hard-coded NMS.
    """
    output_head = find_output_head(detector)
    for head in (output_head, *find_box_heads(detector)):
        if ignore_reason := get_head_capabilities(head.cls).nms_ignore_reason:
            reason = Reason.NO_NMS if ignore_reason == NO_NMS_REASON else Reason.FIXED_NMS
            raise UsageError(reason, f'{head.format_type()} {ignore_reason}')
    test_cfg = ConfigNode((*detector.key_path, 'test_cfg'), detector.cfg.get('test_cfg') or {})
    stage_key = 'rpn' if issubclass(detector.cls, RPN) else 'rcnn'
    for node in (*test_cfg.get_children(stage_key), test_cfg):
        if isinstance(node.cfg.get('nms'), Mapping):
            return node
    raise UsageError(
        Reason.NO_NMS, f'{output_head.format_type()} runs no NMS: {test_cfg.key} has no nms dict'
    )
