_base_ = './yolov3_d53_iou_8xb8-50k_voc0712.py'

model = dict(bbox_head=dict(loss_bbox=dict(type='mmdet_diou.GIoULoss')))
