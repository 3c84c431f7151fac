_base_ = './ssd300_r50_fpn_ciou_1xb32-120k_voc0712.py'

model = dict(test_cfg=dict(nms=dict(type='diou_nms')))
