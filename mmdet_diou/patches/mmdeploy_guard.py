"""Rejects an MMDeploy export whose deploy config does not load this package's rewriters."""

from __future__ import annotations

import sys
from typing import Any

import torch
from mmdet.models import BaseDetector

from mmdet_diou.models.layers import EmbeddingBranch
from mmdet_diou.postprocess import uses_plugin_nms

from .patching import add_precondition

_REWRITER_MODULE = 'mmdet_diou.deploy.mmdeploy'


@add_precondition
def require_rewriters(detector: BaseDetector, *args: Any, **kwargs: Any) -> None:
    """Raise a ``ValueError`` if MMDeploy alone would export a registered NMS or embedding head."""
    if not torch.jit.is_tracing() or _REWRITER_MODULE in sys.modules:
        return
    if not type(detector).forward.__module__.startswith('mmdeploy.'):
        return
    for head in detector.children():
        if isinstance(head, EmbeddingBranch) or uses_plugin_nms(getattr(head, 'test_cfg', None)):
            raise ValueError(
                f'MMDeploy cannot export the NMS of {type(head).__name__} by itself; add '
                f'module=[{_REWRITER_MODULE!r}] to codebase_config in the deploy config'
            )
