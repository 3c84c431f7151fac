_base_ = './faster-rcnn_r50-caffe_fpn_iou_8xb2-90k_coco.py'

model = dict(
    roi_head=dict(
        bbox_head=dict(loss_bbox=dict(type='mmdet_diou.CIoULoss', aspect_gradient='paper'))
    )
)
