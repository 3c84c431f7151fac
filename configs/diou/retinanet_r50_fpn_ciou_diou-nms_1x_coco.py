_base_ = './retinanet_r50_fpn_ciou_1x_coco.py'

model = dict(test_cfg=dict(nms=dict(type='diou_nms')))
