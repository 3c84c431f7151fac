"""Caches the candidates (the boxes before NMS) of each test image on disk."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from mmengine.config import Config
from mmengine.structures import InstanceData
from rich.progress import Progress
from torch import Tensor

from mmdet_diou.tools.config.inspection import find_detector, find_nms_test_cfg
from mmdet_diou.tools.errors import Reason, UsageError
from mmdet_diou.utils.files import write_atomically

from .distributed_inference import gather_predictions
from .fingerprint import (
    SourceSnapshot,
    compute_digest,
    describe_config_code,
    find_changed_source,
    snapshot_sources,
)
from .image_loader import ImageLoader
from .inference import CandidatePredictor, uses_autocast
from .rank_group import RankGroup
from .work_directory import INDEX_FILE_NAME, ROWS_FILE_NAME, delete_entry, delete_other_entries

_FORMAT_VERSION = 2  # incrementing it invalidates every existing cache
_NUM_BASE_COLUMNS = 6  # x1, y1, x2, y2, score, label
_BYTES_PER_VALUE = 4
# Keys of `test_cfg` that the candidates do not depend on
_NMS_KEYS = ('nms', 'max_per_img')


class CandidateCache:
    """Reads cached candidates from disk, one image at a time.

    ``rows.float32`` has one row per candidate: ``x1, y1, x2, y2``, the score, the label and, if the
    head predicts one, the embedding. ``index.json`` has the range of rows of each image. It is
    written last, so the rows are complete if it exists.

    Args:
        directory: The cache entry, which contains both files.

    Attributes:
        directory: The same directory.
        clip_shapes: For each image, the height and width to clip its boxes to after NMS, if any.
        network_ms: The mean inference time per image, in milliseconds.
        has_embeddings: Whether the rows include embeddings.
        sources: The modules that were imported during inference.

    Raises:
        OSError: If a file is missing.
        ValueError: If a file is incomplete.
    """

    def __init__(self, directory: Path) -> None:
        index = json.loads((directory / INDEX_FILE_NAME).read_bytes())
        self.directory = directory
        self._rows_path = directory / ROWS_FILE_NAME
        self._num_columns: int = index['width']
        self._row_ranges: list[list[int]] = index['row_ranges']
        self.clip_shapes: list[list[int] | None] = index['clip_shapes']
        self.network_ms: float = index['network_ms']
        self.sources: SourceSnapshot = index['sources']
        self.has_embeddings = self._num_columns > _NUM_BASE_COLUMNS
        num_rows = max(stop for _, stop in self._row_ranges)
        expected_size = num_rows * self._num_columns * _BYTES_PER_VALUE
        actual_size = self._rows_path.stat().st_size
        if actual_size != expected_size:
            raise ValueError(f'{self._rows_path} has {actual_size} bytes, expected {expected_size}')

    def count_candidates(self) -> np.ndarray:
        """Count the candidates of each image."""
        return np.diff(self._row_ranges)[:, 0]

    def sample_image_inds(self, max_count: int) -> range:
        """Get the indices of at most ``max_count`` evenly spaced images."""
        num_images = len(self._row_ranges)
        return range(0, num_images, math.ceil(num_images / max_count))

    def read_candidates(
        self, image_inds: Iterable[int], with_embeddings: bool = True
    ) -> Iterator[InstanceData]:
        """Read the candidates of the given images.

        Args:
            image_inds: Indices into the dataset.
            with_embeddings: Whether to include ``embeddings`` if the cache has them.

        Yields:
            Per image, ``bboxes`` of shape ``(N, 4)``, ``scores`` and ``labels`` of shape ``(N,)``,
            and optionally ``embeddings`` of shape ``(N, D)``.
        """
        width = self._num_columns
        with self._rows_path.open('rb') as file:
            for image_index in image_inds:
                start, stop = self._row_ranges[image_index]
                file.seek(start * width * _BYTES_PER_VALUE)
                rows = np.fromfile(file, np.float32, (stop - start) * width).reshape(-1, width)
                yield _unpack_rows(rows if with_embeddings else rows[:, :_NUM_BASE_COLUMNS])


def load_or_build_cache(
    cfg: Config,
    weights: dict[str, Tensor],
    loader: ImageLoader,
    image_digest: str,
    cache_root: Path,
    device: torch.device,
    ranks: RankGroup,
    progress: Progress,
) -> CandidateCache:
    """Open the cached candidates of a detector, running inference first if they are outdated.

    On success, every other entry of the cache is deleted.

    Args:
        cfg: The config of the detector.
        weights: The state dict of the detector.
        loader: The test images.
        image_digest: The ``image_digest`` of their ``EvaluationSet``.
        cache_root: The cache directory of a locked work directory.
        device: The device to run inference on.
        ranks: The connected ranks, of which this is rank 0. The others call ``run_worker_rank``.
        progress: The progress display, whose console reports whether the cache is used.

    Returns:
        The candidates of every image of ``loader``.

    Raises:
        UsageError: If inference fails for a reason that ``CandidatePredictor`` or ``ImageLoader``
            detects, or yields no candidates.
        OSError: If the cache cannot be written.
    """
    entry = cache_root / _compute_entry_name(cfg, weights, loader, image_digest, device)
    cache = _open_current_cache(entry, progress)
    ranks.broadcast_value(cache is None)
    if cache is None:
        sources = snapshot_sources()  # before inference, during which the user may edit a file
        predictor = CandidatePredictor(cfg, weights, device)
        delete_entry(entry)
        try:
            entry.mkdir(exist_ok=True)
            _write_candidates(predictor, loader, ranks, sources, entry, progress)
        except BaseException:
            delete_entry(entry)
            raise
        cache = CandidateCache(entry)
    delete_other_entries(entry)
    return cache


def run_worker_rank(
    cfg: Config,
    weights: dict[str, Tensor],
    loader: ImageLoader,
    device: torch.device,
    ranks: RankGroup,
) -> None:
    """Run the part of ``load_or_build_cache`` for a rank other than 0, which writes no file."""
    needs_inference = ranks.broadcast_value(False)
    if needs_inference:
        predictor = CandidatePredictor(cfg, weights, device)
        list(gather_predictions(predictor, loader, ranks))
        ranks.gather_values(predictor.total_seconds)


def _compute_entry_name(
    cfg: Config,
    weights: Mapping[str, Tensor],
    loader: ImageLoader,
    image_digest: str,
    device: torch.device,
) -> str:
    """Hash every input that the candidates depend on, apart from the imported modules."""
    model_cfg = Config(dict(model=copy.deepcopy(cfg.model)))
    test_cfg = find_nms_test_cfg(find_detector(model_cfg)).cfg
    for key in _NMS_KEYS:
        test_cfg.pop(key, None)
    return compute_digest(
        _FORMAT_VERSION,
        model_cfg.model,
        weights,
        loader.batch_options,
        image_digest,
        device.type,
        uses_autocast(cfg),
        describe_config_code(cfg),
    )


def _open_current_cache(entry: Path, progress: Progress) -> CandidateCache | None:
    try:
        cache = CandidateCache(entry)
    except (KeyError, OSError, TypeError, ValueError):
        return None
    if changed_path := find_changed_source(cache.sources):
        progress.console.print(f'The cache is outdated: {changed_path} changed', soft_wrap=True)
        return None
    progress.console.print(f'Using the cached candidates in {entry}', soft_wrap=True)
    return cache


def _write_candidates(
    predictor: CandidatePredictor,
    loader: ImageLoader,
    ranks: RankGroup,
    sources: SourceSnapshot,
    entry: Path,
    progress: Progress,
) -> None:
    row_ranges = {}
    clip_shapes = {}
    num_rows = 0
    num_columns = _NUM_BASE_COLUMNS
    image_inds = range(len(loader.dataset))
    for image_index, candidates, clip_shape in progress.track(
        gather_predictions(predictor, loader, ranks),
        total=len(image_inds),
        description='Running inference',
    ):
        rows = _pack_rows(candidates)
        _append_to_file(entry / ROWS_FILE_NAME, rows.tobytes())
        row_ranges[image_index] = num_rows, num_rows + len(rows)
        clip_shapes[image_index] = clip_shape
        num_rows += len(rows)
        num_columns = max(num_columns, rows.shape[1])
    total_seconds = sum(ranks.gather_values(predictor.total_seconds))
    if row_ranges.keys() != set(image_inds):
        raise UsageError(
            Reason.INVALID_DATASET,
            f'the detector returned {len(row_ranges)} of the {len(image_inds)} data samples; '
            'test_dataloader.collate_fn and the model must keep each sample and its metainfo',
        )
    if num_rows == 0:
        raise UsageError(
            Reason.INVALID_CHECKPOINT,
            'no box scores above score_thr in any test image; is the checkpoint trained?',
        )
    index = dict(
        row_ranges=[row_ranges[image_index] for image_index in image_inds],
        clip_shapes=[clip_shapes[image_index] for image_index in image_inds],
        width=num_columns,
        network_ms=1000 * total_seconds / len(image_inds),
        sources=sources | snapshot_sources(sources),
    )
    write_atomically(entry / INDEX_FILE_NAME, json.dumps(index))


def _append_to_file(path: Path, content: bytes) -> None:
    try:
        with path.open('ab') as file:
            file.write(content)
    except OSError as error:  # that of `write` names no file
        raise OSError(error.errno, error.strerror, str(path)) from None


def _pack_rows(candidates: InstanceData) -> np.ndarray:
    columns = [candidates.bboxes, candidates.scores[:, None], candidates.labels[:, None].float()]
    if 'embeddings' in candidates:
        columns.append(candidates.embeddings)
    return torch.cat(columns, dim=1).numpy()


def _unpack_rows(rows: np.ndarray) -> InstanceData:
    fields = dict(bboxes=rows[:, :4], scores=rows[:, 4], labels=rows[:, 5].astype(np.int64))
    if rows.shape[1] > _NUM_BASE_COLUMNS:
        fields['embeddings'] = rows[:, _NUM_BASE_COLUMNS:]
    # The copies are contiguous, like a head's outputs, so that no NMS timing includes a copy.
    return InstanceData(**{name: torch.from_numpy(field.copy()) for name, field in fields.items()})
