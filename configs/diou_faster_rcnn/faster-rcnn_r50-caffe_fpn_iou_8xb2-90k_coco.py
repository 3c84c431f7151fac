_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50-caffe_fpn_90k_coco.py'
custom_imports = dict(imports=['mmdet_diou'])

model = dict(
    rpn_head=dict(loss_bbox=dict(type='SmoothL1Loss', beta=1 / 9)),
    roi_head=dict(
        bbox_head=dict(
            type='mmdet_diou.IoUShared2FCBBoxHead',
            loss_bbox=dict(type='mmdet_diou.IoULoss', loss_weight=12.0),
        )
    ),
    test_cfg=dict(rcnn=dict(nms=dict(type='greedy_nms'))),
)
train_dataloader = dict(sampler=dict(type='InfiniteSampler'))
