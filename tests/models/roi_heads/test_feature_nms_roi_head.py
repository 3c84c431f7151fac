import torch
from torch.testing import assert_close

from tests.utils import models


def test_roi_head_predicts_masks_aligned_with_boxes():
    overrides = {
        'roi_head.type': 'mmdet_diou.FeatureNMSStandardRoIHead',
        'roi_head.mask_head.num_convs': 0,
        'test_cfg.rcnn.max_per_img': 8,
        'test_cfg.rcnn.nms.type': 'feature_nms',
    }
    model = models.build_detector(models.MASK_RCNN, overrides)
    model.roi_head.mask_head.conv_logits.bias.data.fill_(20)  # each mask fills its box
    meta = dict(scale_factor=(2.0, 2.0), ori_shape=(64, 64))
    pred_instances = models.run_prediction(model, meta)[0]
    assert len(pred_instances) == len(pred_instances.embeddings) == 8
    for box, mask in zip(pred_instances.bboxes, pred_instances.masks):
        rows, columns = mask.nonzero(as_tuple=True)
        extent = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert_close(extent.float(), box, atol=1, rtol=0)
