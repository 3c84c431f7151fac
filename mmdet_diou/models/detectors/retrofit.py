"""Trains only the embedding of a detector, and leaves every other weight bit-identical."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any, SupportsIndex

from mmdet.models import BaseDetector
from mmdet.registry import MODELS as MMDET_MODELS
from torch import nn

from mmdet_diou.models.layers import EmbeddingBranch
from mmdet_diou.registry import MODELS, register_class


@register_class(MODELS)
class Retrofit:
    """Builds a detector in which everything but the embedding towers is frozen.

    The result is an instance of a subclass of ``detector``, so its checkpoints have the same keys.
    Batch-norm statistics are frozen too. Its only loss is ``loss_embedding``, and it raises a
    ``ValueError`` in training unless a checkpoint has set every frozen parameter.

    Args:
        detector: The type of the detector, such as ``'RetinaNet'``.
        **config: The arguments of that detector, with a FeatureNMS head.

    Raises:
        ValueError: If ``detector`` is unknown, or has no FeatureNMS head.
    """

    def __new__(cls, detector: str | type, **config: Any) -> BaseDetector:
        with MMDET_MODELS.switch_scope_and_registry(None) as registry:
            detector_class = registry.get(detector) if isinstance(detector, str) else detector
        if detector_class is None:
            raise ValueError(
                f'Retrofit: detector={detector!r} is not registered; '
                'add the module that defines it to custom_imports'
            )
        return _make_frozen_subclass(detector_class)(**config)


@cache
def _make_frozen_subclass(detector_class: type) -> type:
    namespace = dict(__module__=__name__)
    return type(detector_class.__name__, (_FrozenDetector, detector_class), namespace)


def _create_frozen_detector(detector_class: type) -> nn.Module:
    """Create an uninitialized instance. Pickled models refer to this function by name."""
    return object.__new__(_make_frozen_subclass(detector_class))


class _FrozenDetector(nn.Module):
    def __init__(self, **config: Any) -> None:
        super().__init__(**config)
        heads = {
            name: module
            for name, module in self.named_modules()
            if isinstance(module, EmbeddingBranch)
        }
        if not heads:
            raise ValueError(
                'Retrofit needs a FeatureNMS head; `mmdet-diou adapt --nms feature` sets one'
            )
        self._towers = [head.embedding for head in heads.values()]
        for head in heads.values():
            head.loss_weighting = None  # only one loss remains
        # Not in a hook: DDP records which parameters require gradients when it wraps the model.
        self.requires_grad_(False)
        for tower in self._towers:
            tower.requires_grad_(True)
        trainable_prefixes = tuple(f'{name}.embedding.' for name in heads)
        self._unloaded_names = {
            name for name, _ in self.named_parameters() if not name.startswith(trainable_prefixes)
        }
        self.train()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
        # The class is made at run time, so pickle cannot find it by name.
        _, detector_class = type(self).__bases__
        return _create_frozen_detector, (detector_class,), *super().__reduce_ex__(protocol)[2:]

    def train(self, mode: bool = True) -> _FrozenDetector:
        super().train(False)
        for tower in self._towers:
            tower.train(mode)
        self.training = mode
        return self

    def loss(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if self._unloaded_names:
            raise ValueError(
                f'Retrofit would freeze {len(self._unloaded_names)} untrained parameters, such as '
                f'{min(self._unloaded_names)}: set load_from to a checkpoint of this detector'
            )
        losses = super().loss(*args, **kwargs)  # type: ignore[misc]
        return {name: value for name, value in losses.items() if 'loss_embedding' in name}

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        for name, parameter in self.named_parameters():
            if getattr(state_dict.get(prefix + name), 'shape', None) == parameter.shape:
                self._unloaded_names.discard(name)
