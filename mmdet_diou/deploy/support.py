"""Decides whether the exported post-processing reproduces that of a model."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from mmdet_diou.registry import SCOPE


def check_inherits_prediction(
    module: nn.Module, supported_classes: Sequence[type], method_names: Sequence[str]
) -> None:
    """Check that a module predicts exactly as one of the supported classes does.

    Args:
        module: A detector or a head.
        supported_classes: The MMDetection classes whose prediction the export implements.
        method_names: The methods that make up that prediction.

    Raises:
        ValueError: If ``module`` is not an instance of a supported class, or if a class that is not
            from this package overrides one of the methods.
    """
    name = type(module).__name__
    base = next((cls for cls in supported_classes if isinstance(module, cls)), None)
    if base is None:
        supported_names = ', '.join(cls.__name__ for cls in supported_classes)
        raise ValueError(f'cannot export the NMS of {name}; supported types: {supported_names}')
    for cls in type(module).__mro__:
        if cls in base.__mro__ or cls.__module__.startswith(f'{SCOPE}.'):
            continue
        for method_name in method_names:
            if method_name in vars(cls):
                raise ValueError(
                    f'cannot export the NMS of {name}: {cls.__name__} overrides '
                    f'{base.__name__}.{method_name}'
                )
