_base_ = './yolov3_d53_ciou_8xb8-50k_voc0712.py'

model = dict(test_cfg=dict(nms=dict(type='diou_nms', beta=0.6)))
