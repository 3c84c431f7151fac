import torch
from torch.testing import assert_close

from tests.utils import models


def test_fcos_head_targets_equal_mmdet_targets():
    head = models.build_with_embedding_head('FCOSHead').bbox_head
    gt_instances = models.make_data_sample().gt_instances
    gt_instances.labels = torch.tensor([1, 0])
    points = head.prior_generator.grid_priors(
        [(side, side) for side in (16, 8, 4, 2, 1)], device='cpu'
    )
    mmdet_head = models.build_with_mmdet_head('FCOSHead').bbox_head
    assert_close(
        head.get_targets(points, [gt_instances]), mmdet_head.get_targets(points, [gt_instances])
    )


def test_yolox_head_predicts_nothing_with_nan_objectness():
    model = models.build_with_embedding_head('YOLOXHead', {'test_cfg.score_thr': 0.01})
    for conv in model.bbox_head.multi_level_conv_obj:
        conv.bias.data.fill_(torch.nan)
    assert len(models.run_prediction(model)[0]) == 0
