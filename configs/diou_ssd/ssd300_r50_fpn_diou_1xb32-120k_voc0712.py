_base_ = './ssd300_r50_fpn_iou_1xb32-120k_voc0712.py'

model = dict(bbox_head=dict(loss_bbox=dict(type='mmdet_diou.DIoULoss')))
