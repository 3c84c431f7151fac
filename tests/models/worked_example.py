"""One predicted box and its DIoU loss in closed form, for the tests of the IoU heads."""

from tests.utils import models

DIOU_LOSS_CFG = dict(type='mmdet_diou.DIoULoss', loss_weight=3.0)
PRED_BOX = [0, 0, 40, 100]
GT_BOX = [10, 10, 50, 110]
# The intersection is 30 × 90 and the union 5,300. The centers are (10, 10) apart, and the enclosing
# box is 50 × 110.
DIOU_LOSS_BY_FRAME = {
    'pixel': 1 - 2700 / 5300 + (10**2 + 10**2) / (50**2 + 110**2),
    # The image is 64 × 128, so normalization scales y by half relative to x.
    'image': 1 - 2700 / 5300 + (10**2 + 5**2) / (50**2 + 55**2),
    # The proposal is 40 × 100.
    'proposal': 1 - 2700 / 5300 + (0.25**2 + 0.1**2) / (1.25**2 + 1.1**2),
}


def make_targets(*boxes_per_image):
    """Return the ``batch_gt_instances`` and the ``batch_img_metas`` of 64 × 128 images."""
    samples = [models.make_data_sample(boxes, shape=(128, 64)) for boxes in boxes_per_image]
    return [sample.gt_instances for sample in samples], [sample.metainfo for sample in samples]
