"""Runs the frozen detector once on each image, so that all embeddings train on cached features."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch
from mmdet.models import BaseDetector
from mmdet.registry import DATASETS, MODELS
from mmdet.structures.bbox import bbox_flip, bbox_overlaps, scale_boxes
from mmengine.config import Config
from mmengine.runner import set_random_seed
from mmengine.structures import InstanceData
from rich.progress import track
from torch import Tensor
from torch.nn import functional

from mmdet_diou.evaluation.functional.matching import GroundTruth
from mmdet_diou.postprocess import decode_candidates
from mmdet_diou.tools.checkpoint import load_weights, read_weights

_META_KEYS = ('img_id', 'ori_shape', 'img_shape', 'scale_factor', 'flip', 'instances')
_MIN_GT_IOU = 0.5


class View(NamedTuple):
    """One resized and possibly flipped image, after the detector. Boxes are in its coordinates.

    Attributes:
        features: Per pyramid level, a float16 map of shape ``(1, C, H, W)``.
        boxes: The candidates, which are the boxes before NMS, shape ``(N, 4)``.
        scores: ``(N,)``.
        prior_inds: The anchor of each candidate, shape ``(N,)``.
        object_ids: The person that each candidate matches at an IoU of 0.5, or -1, shape ``(N,)``.
        positive_prior_inds: The anchors that the detector's assigner makes positive, ``(P,)``.
        positive_object_ids: The person of each of those, shape ``(P,)``.
        head_centers: The center of each person's head, or NaN if it is unannotated, ``(G, 2)``.
        original_boxes: ``boxes`` divided by the scale factor of the view.
        ground_truth: The annotations in the original image.
    """

    features: list[Tensor]
    boxes: Tensor
    scores: Tensor
    prior_inds: Tensor
    object_ids: Tensor
    positive_prior_inds: Tensor
    positive_object_ids: Tensor
    head_centers: Tensor
    original_boxes: Tensor
    ground_truth: GroundTruth


def build_detector(cfg: Config, checkpoint: str) -> BaseDetector:
    """Build the detector of ``cfg`` with the weights of ``checkpoint``, in evaluation mode."""
    detector = MODELS.build(cfg.model)
    load_weights(detector, read_weights(checkpoint))
    return detector.eval().to(memory_format=torch.channels_last)


def load_views(cfg: Config, detector: BaseDetector, split: str, work_dir: Path) -> list[View]:
    """Load the views of a split from the work directory, computing them if they are missing.

    Args:
        cfg: A config with an ``OdgtDataset`` whose test pipeline has a ``Resize``.
        detector: A one-class detector with an anchor head.
        split: ``'test'`` or ``'train'`` for the images as the test pipeline loads them, or
            ``'flipped'`` for the training images, flipped and at a random scale.
        work_dir: The directory of the cache.

    Returns:
        One view per image.
    """
    cache_path = work_dir / f'{split}_views.pt'
    if cache_path.exists():
        return torch.load(cache_path, weights_only=False)
    set_random_seed(0)
    resize = next(step for step in cfg.test_dataloader.dataset.pipeline if step.type == 'Resize')
    if split == 'flipped':
        resize = dict(resize, type='RandomResize', ratio_range=(0.75, 1.2))
    pipeline = [
        dict(type='LoadImageFromFile'),
        resize,
        dict(type='RandomFlip', prob=float(split == 'flipped')),
        dict(type='PackDetInputs', meta_keys=_META_KEYS),
    ]
    loader_cfg = cfg.test_dataloader if split == 'test' else cfg.train_dataloader
    dataset_cfg = dict(loader_cfg.dataset, pipeline=pipeline, test_mode=True)
    dataset = DATASETS.build(dataset_cfg)
    head_dataset = DATASETS.build(dict(dataset_cfg, box='head'))
    views = [
        _compute_view(detector, dataset[index], head_dataset.get_data_info(index)['instances'])
        for index in track(range(len(dataset)), f'Computing the {split} views')
    ]
    temporary_path = cache_path.with_suffix('.tmp')
    torch.save(views, temporary_path)
    temporary_path.replace(cache_path)
    return views


@torch.no_grad()
def _compute_view(detector: BaseDetector, sample: dict, head_instances: list[dict]) -> View:
    batch = detector.data_preprocessor({key: [value] for key, value in sample.items()})
    meta = batch['data_samples'][0].metainfo
    head = detector.bbox_head
    features = detector.extract_feat(batch['inputs'].contiguous(memory_format=torch.channels_last))
    cls_scores, bbox_preds = ([level.contiguous() for level in maps] for maps in head(features))
    [candidates], [prior_inds] = decode_candidates(
        head, (cls_scores, bbox_preds), [meta], head.test_cfg
    ).split_by_image()

    def convert_boxes(annotations: GroundTruth) -> Tensor:
        boxes = scale_boxes(torch.from_numpy(annotations.boxes).float(), meta['scale_factor'])
        return bbox_flip(boxes, meta['img_shape']) if meta['flip'] else boxes

    ground_truth = GroundTruth.from_instances(meta['instances'])
    is_person = torch.from_numpy(~ground_truth.ignored)
    person_boxes = convert_boxes(ground_truth)[is_person]
    head_centers = torch.full((len(person_boxes), 2), torch.nan)
    if len(head_instances) == len(is_person):  # otherwise the dataset has dropped an empty box
        heads = GroundTruth.from_instances(head_instances)
        centers = convert_boxes(heads).view(-1, 2, 2).mean(dim=1)
        head_centers = centers.masked_fill(torch.from_numpy(heads.ignored)[:, None], torch.nan)[
            is_person
        ]
    # The padding column wins where no person reaches the threshold.
    gt_iou = bbox_overlaps(candidates.bboxes, person_boxes)
    object_ids = functional.pad(gt_iou, (1, 0), value=_MIN_GT_IOU).argmax(dim=1) - 1

    sizes = [level.shape[2:] for level in features]
    priors = torch.cat(head.prior_generator.grid_priors(sizes, device='cpu'))
    gt_instances = InstanceData(bboxes=person_boxes, labels=torch.zeros(len(person_boxes)).long())
    assigned_gt_inds = head.assigner.assign(InstanceData(priors=priors), gt_instances).gt_inds
    (positive_prior_inds,) = (assigned_gt_inds > 0).nonzero(as_tuple=True)
    height, width = meta['ori_shape']
    return View(
        features=[level.half() for level in features],
        boxes=candidates.bboxes,
        scores=candidates.scores,
        prior_inds=prior_inds,
        object_ids=object_ids,
        positive_prior_inds=positive_prior_inds,
        positive_object_ids=assigned_gt_inds[positive_prior_inds] - 1,
        head_centers=head_centers,
        original_boxes=scale_boxes(candidates.bboxes, [1 / x for x in meta['scale_factor']]),
        ground_truth=ground_truth._replace(clip_size=(width, height)),
    )
