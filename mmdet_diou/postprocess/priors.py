"""Looks up priors, and the values that a dense head predicts for them.

A prior's index counts through the levels, within a level through the positions of its map, and
within a position through the ``A`` base priors.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import TypeAlias, cast

import torch
from mmdet.models.task_modules import AnchorGenerator, MlvlPointGenerator
from mmdet.structures.bbox import BaseBoxes, cat_boxes
from torch import Tensor

from mmdet_diou.ops.backends import dispatch
from mmdet_diou.ops.backends.interface import CPUBackend
from mmdet_diou.ops.recording import is_recording
from mmdet_diou.ops.transfer import get_constant

PriorGenerator: TypeAlias = AnchorGenerator | MlvlPointGenerator


def select_priors(
    generator: PriorGenerator, maps: Sequence[Tensor], prior_inds: Tensor, **options: bool
) -> Tensor | BaseBoxes:
    """Look up the anchors or points of some priors.

    Args:
        generator: The head's ``prior_generator``.
        maps: One output map per level, which sets the sizes, the dtype and the device.
        prior_inds: Indices into the concatenated priors of all levels, shape ``(N,)``.
        **options: Further arguments of ``generator.grid_priors``.

    Returns:
        ``N`` priors.
    """
    sizes = tuple(level.shape[-2:] for level in maps)
    make_priors = _make_priors.__wrapped__ if is_recording() else _make_priors  # see get_constant
    priors = make_priors(generator, sizes, dtype=maps[0].dtype, device=maps[0].device, **options)
    return priors.index_select(0, prior_inds) if isinstance(priors, Tensor) else priors[prior_inds]


@lru_cache(maxsize=16)  # a few padded sizes cover most images of a dataset
def _make_priors(generator: PriorGenerator, sizes: tuple, **options: object) -> Tensor | BaseBoxes:
    return cat_boxes(generator.grid_priors(list(sizes), **options))


def compute_level_starts(maps: Sequence[Tensor], dim: int) -> tuple[int, ...]:
    """Compute the first prior index of each ``(B, A * dim, H, W)`` map, then the prior count."""
    return 0, *accumulate(level.shape[1:].numel() // dim for level in maps)


def find_levels(maps: Sequence[Tensor], dim: int, prior_inds: Tensor) -> Tensor:
    """Find the index of the ``(B, A * dim, H, W)`` map that each of ``prior_inds`` belongs to."""
    level_stops = get_constant(compute_level_starts(maps, dim)[1:], torch.int64, prior_inds.device)
    return torch.bucketize(prior_inds, level_stops, right=True)


def concatenate_levels(maps: Sequence[Tensor], dim: int) -> Tensor:
    """Copy ``(B, A * dim, H, W)`` maps into one tensor of shape ``(B, A, dim, sum of H * W)``."""
    return torch.cat([level.flatten(2) for level in maps], dim=2).unflatten(1, (-1, dim))


def index_priors(values: Tensor, image_inds: Tensor, prior_inds: Tensor) -> Tensor:
    """Read ``dim`` values for each pair of indices from a result of ``concatenate_levels``."""
    num_base_priors = values.shape[1]
    return values[image_inds, prior_inds % num_base_priors, :, prior_inds // num_base_priors]


def gather_priors(
    maps: Sequence[Tensor], dim: int, image_inds: Tensor, prior_inds: Tensor
) -> Tensor:
    """Read the values of some priors from a head's output maps.

    Args:
        maps: One map of shape ``(B, A * dim, H, W)`` per level.
        dim: The number of values per prior.
        image_inds: The image of each prior, shape ``(N,)``.
        prior_inds: Indices into the concatenated priors of all levels, shape ``(N,)``.

    Returns:
        The values, shape ``(N, dim)``.
    """
    backend = get_map_backend(maps)
    if backend is not None and prior_inds.dtype == torch.int64:
        return backend.gather_priors(maps, dim, image_inds, prior_inds)
    return index_priors(concatenate_levels(maps, dim), image_inds, prior_inds)


def get_map_backend(maps: Sequence[Tensor]) -> CPUBackend | None:
    """Return the backend whose kernels can read ``maps`` in place, or ``None`` if there is none."""
    backend = dispatch.select_backend(maps[0])
    if hasattr(backend, 'gather_priors') and all(
        level.dtype == torch.float32 and not level.requires_grad for level in maps
    ):
        return cast(CPUBackend, backend)
    return None


def flatten_batch(prior_inds: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Concatenate the prior indices of a batch.

    Args:
        prior_inds: For each image, indices of shape ``(P,)``.

    Returns:
        The image index and the prior index of every element, each of shape ``(sum of P,)``.
    """
    image_inds = [torch.full_like(inds, index) for index, inds in enumerate(prior_inds)]
    return torch.cat(image_inds), torch.cat(list(prior_inds))
