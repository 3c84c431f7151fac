_base_ = './retinanet_r18_ciou_diou-nms.py'

model = dict(
    bbox_head=dict(type='mmdet_diou.FeatureNMSRetinaHead'),
    test_cfg=dict(nms=dict(type='feature_nms')),
)
