_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmdet_diou'])

model = dict(
    train_cfg=dict(rpn_proposal=dict(nms=dict(type='greedy_nms'))),
    test_cfg=dict(rpn=dict(nms=dict(type='greedy_nms')), rcnn=dict(nms=dict(type='greedy_nms'))),
)
