"""Keeps test-time augmentation and large-image merging from undoing FeatureNMS.

Each public function takes the original that it replaces, followed by the original's arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mmdet.models import DetTTAModel
from mmdet.structures import DetDataSample, SampleList
from mmdet.utils import ConfigType
from mmengine.structures import InstanceData

from mmdet_diou.postprocess import DISTINCT_OBJECTS_KEY, get_nms_class, merge_views
from mmdet_diou.postprocess.nms_config import MMCV_NMS_MODULE


def merge_augmented_views(
    original: Callable, model: DetTTAModel, data_samples: SampleList
) -> DetDataSample:
    """Merge the predictions for the augmented views of one image.

    Returns:
        The first sample, with the merged ``pred_instances``.
    """
    # The original raises MMDetection's error for masks, which it does not support.
    if not _has_distinct_objects(data_samples) or 'masks' in data_samples[0].pred_instances:
        return original(model, data_samples)
    views = [_copy_pred_instances(sample) for sample in data_samples]
    for view, sample in zip(views, data_samples):
        view.bboxes = model.merge_aug_bboxes([view.bboxes], None, [sample.metainfo])
    merged = data_samples[0]
    merged.pred_instances = merge_views(views, model.tta_cfg['nms'])[: model.tta_cfg['max_per_img']]
    return merged


def merge_tiles(
    original: Callable,
    results: SampleList,
    offsets: Sequence[tuple[int, int]],
    src_image_shape: tuple[int, int],
    nms_cfg: ConfigType,
) -> DetDataSample:
    """Merge the predictions for the tiles of a large image.

    Returns:
        A copy of the first sample, with the merged ``pred_instances`` in image coordinates.

    Raises:
        ValueError: If ``results`` and ``offsets`` differ in length.
    """
    has_distinct_objects = _has_distinct_objects(results)
    if not has_distinct_objects and get_nms_class(nms_cfg) is None:
        return original(results, offsets, src_image_shape, nms_cfg)
    if len(results) != len(offsets):
        raise ValueError(f'{len(results)} results need as many offsets, not {len(offsets)}')
    tiles = [_copy_pred_instances(sample) for sample in results]
    for tile, (x, y) in zip(tiles, offsets):
        tile.bboxes = tile.bboxes + tile.bboxes.new_tensor([x, y, x, y])
        if 'masks' in tile:  # only the kept masks are padded to the image size
            tile.offset_masks = [(mask, int(x), int(y)) for mask in tile.pop('masks')]
    if has_distinct_objects:
        kept = merge_views(tiles, nms_cfg)
    else:
        kept = _run_nms_across_tiles(InstanceData.cat(tiles), nms_cfg)
    if 'offset_masks' in kept:
        kept.masks = results[0].pred_instances.masks.new_zeros(len(kept), *src_image_shape[:2])
        for padded_mask, (mask, x, y) in zip(kept.masks, kept.pop('offset_masks')):
            window = padded_mask[y : y + mask.shape[0], x : x + mask.shape[1]]
            window[:] = mask[: window.shape[0], : window.shape[1]]
    merged = results[0].clone()
    merged.pred_instances = kept
    return merged


def _run_nms_across_tiles(candidates: InstanceData, nms_cfg: ConfigType) -> InstanceData:
    """Run a registered NMS without other fields: embeddings compare only within one tile."""
    dets, keep = MMCV_NMS_MODULE.batched_nms(
        candidates.bboxes, candidates.scores, candidates.labels, nms_cfg
    )
    kept = candidates[keep]
    kept.bboxes = dets[:, :4]
    kept.scores = dets[:, 4]
    return kept


def _has_distinct_objects(samples: SampleList) -> bool:
    return any(sample.pred_instances.get(DISTINCT_OBJECTS_KEY, False) for sample in samples)


def _copy_pred_instances(sample: DetDataSample) -> InstanceData:
    """Make a shallow copy without the metainfo, which an image with no proposals lacks."""
    return InstanceData(**dict(sample.pred_instances.items()))
