_base_ = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmdet_diou'])

model = dict(test_cfg=dict(nms=dict(type='diou_nms')))
