"""Reads the values of some priors from a dense head's output maps, without copying the maps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mmdet_diou.utils.jit import compile_kernel, to_unsigned


def gather_priors(
    maps: Sequence[Tensor], dim: int, image_inds: Tensor, prior_inds: Tensor
) -> Tensor:
    """Read the values of some priors.

    Args:
        maps: One detached float32 map of shape ``(B, A * dim, H, W)`` per level.
        dim: The number of values per prior.
        image_inds: The image of each prior, shape ``(N,)``, int64.
        prior_inds: Indices into the concatenated priors of all levels, shape ``(N,)``, int64.

    Returns:
        The values, shape ``(N, dim)``.

    Raises:
        IndexError: If an index is out of range.
    """
    inds = image_inds.numpy(), prior_inds.numpy()
    values = np.empty((len(inds[1]), dim), np.float32)
    first_prior = row_count = 0
    for level in maps:
        first_prior, level_row_count = _gather_kernel(level.numpy(), first_prior, *inds, values)
        row_count += level_row_count
    if row_count < len(values):
        raise IndexError(
            f'prior_inds must be in [0, {first_prior}), for at most {len(maps[0])} images'
        )
    return torch.from_numpy(values)


@compile_kernel
def _gather_kernel(
    level: np.ndarray,
    first_prior: int,
    image_inds: np.ndarray,
    prior_inds: np.ndarray,
    values: np.ndarray,
) -> tuple[int, int]:
    """Fill the rows of one level. Return the next level's first prior and the number of rows."""
    batch_size, channel_count, height, width = level.shape
    dim = values.shape[1]
    num_base_priors = channel_count // dim
    prior_count = num_base_priors * height * width
    row_count = 0
    for row in range(len(values)):
        index = prior_inds[row] - first_prior
        if 0 <= index < prior_count and 0 <= image_inds[row] < batch_size:
            position, base_prior = divmod(to_unsigned(index), to_unsigned(num_base_priors))
            y, x = divmod(position, to_unsigned(width))
            first_channel = base_prior * to_unsigned(dim)
            for i in range(to_unsigned(dim)):
                values[row, i] = level[to_unsigned(image_inds[row]), first_channel + i, y, x]
            row_count += 1
    return first_prior + prior_count, row_count
