"""Chooses the input shape and the image with which an export is checked."""

from __future__ import annotations

import contextlib
import copy
import io
from pathlib import Path

import mmcv
import numpy as np
import torch
from mmdet.models import BaseDetector
from mmdet.registry import DATASETS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from torch import Tensor

from mmdet_diou.tools.errors import Reason, UsageError

_SIZE_DIVISOR = 32


def infer_image_shape(cfg: Config) -> tuple[int, int]:
    """Infer the input shape from the last ``size`` or ``scale`` in the test pipeline.

    Args:
        cfg: The config of the detector.

    Returns:
        The height and the width, rounded up to multiples of 32.

    Raises:
        UsageError: If the pipeline has neither.
    """
    dataset_cfg = (cfg.get('test_dataloader') or {}).get('dataset') or {}
    for transform in reversed(dataset_cfg.get('pipeline') or cfg.get('test_pipeline') or []):
        size = transform.get('size') or transform.get('scale')
        if size:
            width, height = (size, size) if isinstance(size, int) else size
            return height + -height % _SIZE_DIVISOR, width + -width % _SIZE_DIVISOR
    raise UsageError(
        Reason.INVALID_ARGUMENT, 'the test pipeline has no size or scale; pass --shape H W'
    )


def load_image(path: Path | None, cfg: Config) -> tuple[np.ndarray, str]:
    """Load ``path``, else the first image of the test set, else generate one.

    Args:
        path: The value of ``--image``.
        cfg: The config of the detector.

    Returns:
        A uint8 BGR image of shape ``(H, W, 3)``, and its name for messages.

    Raises:
        UsageError: If ``path`` is not an image.
        OSError: If ``path`` cannot be read.
    """
    if path is not None:
        content = path.read_bytes()
        image = mmcv.imfrombytes(content) if content else None
        if image is None:
            raise UsageError(Reason.INVALID_ARGUMENT, f'--image {path} is not an image')
        return image, str(path)
    # The test set is optional here, and a dataset class can raise any exception.
    with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
        dataset = DATASETS.build(copy.deepcopy(cfg.test_dataloader.dataset))
        return load_image(Path(dataset.get_data_info(0)['img_path']), cfg)
    return np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype=np.uint8), 'random noise'


def preprocess_image(detector: BaseDetector, image: np.ndarray, shape: tuple[int, int]) -> Tensor:
    """Resize an image to ``shape`` and normalize it.

    Padding would give many priors exactly equal scores, whose order is unspecified, so the aspect
    ratio is not kept.

    Args:
        detector: Its ``data_preprocessor`` normalizes the image.
        image: A uint8 BGR image.
        shape: The height and the width.

    Returns:
        A batch of shape ``(1, 3, H, W)``.
    """
    height, width = shape
    pixels = torch.from_numpy(mmcv.imresize(image, (width, height))).permute(2, 0, 1)
    batch = detector.data_preprocessor(dict(inputs=[pixels], data_samples=[DetDataSample()]))
    return batch['inputs'][..., :height, :width].contiguous()
