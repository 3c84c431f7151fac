"""The margin loss that trains FeatureNMS's embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmdet_diou.utils.validation import (
    cast_to_dtype,
    check_tensor,
    get_compute_dtype,
    validate_int64_ids,
    validate_integer,
    validate_number,
)

from .transfer import copy_to_device

# Gathering stores D values per pair. Above this many pairs, torch.pdist avoids that memory.
_MAX_GATHERED_PAIRS = 100_000


class _ImagePairs(NamedTuple):
    """The samples of one image in a concatenated batch, and how many of their pairs are used."""

    first_row: int
    sample_count: int
    total_pair_count: int
    pair_count: int


def margin_loss(
    embeddings: Tensor,
    object_ids: Tensor,
    *,
    alpha: float = 0.2,
    beta: float = 1.0,
    max_pairs: int | None = 5000,
) -> Tensor:
    """Compute the margin loss of FeatureNMS (Eq. 1 and 2 of its paper) for one image.

    For two embeddings at Euclidean distance ``d``, the loss is ``max(0, d - (beta - alpha))`` if
    they belong to the same object, and ``max(0, (beta + alpha) - d)`` otherwise.

    Args:
        embeddings: The embeddings of the image's positive samples, shape ``(N, D)``. They are used
            as given, so L2-normalize them first.
        object_ids: The integer ID of each sample's object, shape ``(N,)``, on the device of
            ``embeddings``.
        alpha: The margin on each side of ``beta``, at least 0.
        beta: The distance that separates pairs of the same object from other pairs, at least 0.
        max_pairs: If there are more pairs than this, this many are sampled uniformly, with
            replacement, from PyTorch's global random number generator. ``None`` uses every pair.

    Returns:
        The mean loss over unordered pairs, a scalar tensor. Its dtype is float64 if ``embeddings``
        is float64, and float32 otherwise. For ``N < 2`` it is a zero that is still connected to
        ``embeddings`` in the autograd graph.

    Raises:
        TypeError: If ``embeddings`` or ``object_ids`` is not a tensor of real numbers, ``alpha`` or
            ``beta`` is not a number, or ``max_pairs`` is not an integer.
        ValueError: If a tensor has the wrong shape or device, ``object_ids`` has a fractional
            value, ``alpha`` or ``beta`` is negative or not finite, or ``max_pairs`` is less than 1.
    """
    check_margin_options(alpha, beta, max_pairs)
    return compute_batch_margin_loss([embeddings], [object_ids], alpha, beta, max_pairs)


def compute_batch_margin_loss(
    batch_embeddings: Sequence[Tensor],
    batch_object_ids: Sequence[Tensor],
    alpha: float,
    beta: float,
    max_pairs: int | None,
) -> Tensor:
    """Compute the mean of ``margin_loss`` over images, with a fixed number of tensor operations.

    Args:
        batch_embeddings: The ``embeddings`` of each image. There is at least one image.
        batch_object_ids: The ``object_ids`` of each image.
        alpha: As in ``margin_loss``, already validated.
        beta: As in ``margin_loss``, already validated.
        max_pairs: As in ``margin_loss``, already validated. It limits each image.

    Returns:
        A scalar.
    """
    batch_object_ids = list(map(_validate_image, batch_embeddings, batch_object_ids))
    dtype = get_compute_dtype(*batch_embeddings)
    embeddings = cast_to_dtype(_concatenate_rows(batch_embeddings), dtype)
    object_ids = _concatenate_rows(batch_object_ids)

    def compute_pair_losses(distances: Tensor, first_inds: Tensor, second_inds: Tensor) -> Tensor:
        is_same_object = object_ids[first_inds] == object_ids[second_inds]
        margins = distances - beta
        return (alpha + torch.where(is_same_object, margins, -margins)).relu()

    terms = []
    gathered_images = []
    stop = 0
    for ids in batch_object_ids:
        start, stop = stop, stop + len(ids)
        total_pair_count = len(ids) * (len(ids) - 1) // 2
        pair_count = min(total_pair_count, max_pairs or total_pair_count)
        if pair_count == total_pair_count > _MAX_GATHERED_PAIRS:
            pair_inds = torch.triu_indices(len(ids), len(ids), 1, device=ids.device) + start
            distances = torch.pdist(embeddings[start:stop])  # in the order of triu_indices
            terms.append(compute_pair_losses(distances, *pair_inds).mean())
        elif pair_count:
            gathered_images.append(_ImagePairs(start, len(ids), total_pair_count, pair_count))
    if gathered_images:
        first_inds, second_inds, pair_counts = _draw_pairs(gathered_images, embeddings.device)
        differences = embeddings.index_select(0, first_inds) - embeddings.index_select(
            0, second_inds
        )
        distances = torch.linalg.vector_norm(differences, dim=1)
        terms.append((compute_pair_losses(distances, first_inds, second_inds) / pair_counts).sum())
    if not terms:
        return embeddings.sum() * 0
    return sum(terms[1:], terms[0]) / len(batch_embeddings)


def _validate_image(embeddings: Tensor, object_ids: Tensor) -> Tensor:
    """Check the tensors of one image, and return ``object_ids`` as int64."""
    check_tensor('embeddings', embeddings)
    if embeddings.ndim != 2:
        raise ValueError(f'embeddings must have shape (N, D), not {tuple(embeddings.shape)}')
    return validate_int64_ids('object_ids', object_ids, reference=('embeddings', embeddings))


def _concatenate_rows(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def _draw_pairs(images: list[_ImagePairs], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return, for each pair of the batch, its two rows and the ``pair_count`` of its image.

    Of ``n`` samples, pair ``t`` joins sample ``t % n`` with the one at the cyclic offset
    ``t // n + 1``. Any ``n (n - 1) / 2`` consecutive ``t``, modulo that count, give each pair once.
    """
    size = sum(image.pair_count for image in images)
    table = copy_to_device(list(zip(*images)), torch.int64, device)
    if len(images) > 1:
        table = table.repeat_interleave(table[3], dim=1, output_size=size)
    first_rows, sample_counts, total_pair_counts, pair_counts = table
    pair_inds = torch.arange(size, device=device)
    if any(image.pair_count < image.total_pair_count for image in images):
        random_inds = torch.randint(2**62, (size,), device=device)
        pair_inds = torch.where(pair_counts < total_pair_counts, random_inds, pair_inds)
    pair_inds %= total_pair_counts
    first_inds = pair_inds % sample_counts
    second_inds = (first_inds + pair_inds // sample_counts + 1) % sample_counts
    return first_inds + first_rows, second_inds + first_rows, pair_counts


def check_margin_options(alpha: float, beta: float, max_pairs: int | None) -> None:
    """Validate the options of ``margin_loss``.

    Args:
        alpha: The margin: a finite number, at least 0.
        beta: The separating distance: a finite number, at least 0.
        max_pairs: The maximum number of pairs: a positive integer, or ``None``.

    Raises:
        TypeError: If an option has the wrong type.
        ValueError: If an option is out of range.
    """
    validate_number('alpha', alpha)
    validate_number('beta', beta)
    if max_pairs is not None:
        validate_integer('max_pairs', max_pairs, low=1)
