# The recipe of the FeatureNMS paper's Section IV and of its author's code; see docs/crowdhuman.md.
_base_ = './retinanet_r50_fpn_feature-nms_1x_crowdhuman.py'

model = dict(
    backbone=dict(
        frozen_stages=0,  # the first convolution and its batch norm
        norm_eval=False,
        init_cfg=dict(
            prefix='backbone.',
            checkpoint='https://download.openmmlab.com/mmdetection/v2.0/retinanet/retinanet_r50_fpn_1x_coco/retinanet_r50_fpn_1x_coco_20200130-c2398f9e.pth',
        ),
    ),
    neck=dict(out_channels=512, norm_cfg=dict(type='BN'), no_norm_on_lateral=True),
    bbox_head=dict(
        type='mmdet_diou.FeatureNMSRetinaSepBNHead',
        num_ins=5,
        in_channels=512,
        feat_channels=512,
        norm_cfg=dict(type='BN'),
        anchor_generator=dict(ratios=[0.5, 1.0, 2.0]),
        loss_cls=dict(_delete_=True, type='CrossEntropyLoss', use_sigmoid=True),
        # Huber's loss is delta times the smooth L1 loss with beta = delta.
        loss_bbox=dict(type='SmoothL1Loss', beta=0.05, loss_weight=0.05),
        loss_weighting=dict(type='mmdet_diou.UncertaintyWeighting'),
    ),
    train_cfg=dict(assigner=dict(neg_iou_thr=0.5)),
    test_cfg=dict(nms_pre=5000),
)

# The longer side gets about the size, and cropping or padding makes the image a square of it.
train_pipeline, fine_pipeline = (
    [
        dict(type='LoadImageFromFile'),
        dict(type='LoadAnnotations', with_bbox=True),
        dict(type='RandomResize', scale=(side, side), ratio_range=(0.9, 1.1), keep_ratio=True),
        dict(type='RandomCrop', crop_size=(side, side), allow_negative_crop=True),
        dict(type='RandomFlip', prob=0.5),
        dict(type='Pad', size=(side, side), pad_val=dict(img=(104, 116, 124))),
        dict(type='PackDetInputs'),
    ]
    for side in (768, 1024)
)
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(1024, 1024), keep_ratio=True),
    dict(type='Pad', size=(1024, 1024), pad_val=dict(img=(104, 116, 124))),
    _base_.test_pipeline[-1],
]
# Table I counts every person, and has no ignore regions.
train_dataloader = dict(
    batch_size=4,
    sampler=dict(type='InfiniteSampler'),
    batch_sampler=None,
    dataset=dict(ignore_regions=False, pipeline=train_pipeline),
)
val_dataloader = test_dataloader = dict(dataset=dict(ignore_regions=False, pipeline=test_pipeline))

train_cfg = dict(
    _delete_=True,
    type='mmdet_diou.TwoStageTrainLoop',
    max_iters=800_000,
    val_interval=50_000,
    switch_iter=750_000,
    switch_pipeline=fine_pipeline,
)
optim_wrapper = dict(
    optimizer=dict(
        _delete_=True,
        type='mmdet_diou.Lamb',
        lr=1e-4,
        weight_decay=1e-4,
        decoupled_weight_decay=False,
    ),
    paramwise_cfg=dict(
        norm_decay_mult=0.0,
        custom_keys=dict(loss_weighting=dict(decay_mult=0.0)),
        bypass_duplicate=True,  # the levels share their convolutions
    ),
)
# A warmup from 1e-5 to 1e-4, then 5e-5, 1e-5 and 5e-6
param_scheduler = [
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=2000),
    dict(type='MultiStepLR', by_epoch=False, milestones=[100_000, 400_000], gamma=0.5),
    dict(type='MultiStepLR', by_epoch=False, milestones=[200_000], gamma=0.2),
]
auto_scale_lr = dict(base_batch_size=4)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=10_000, max_keep_ckpts=3))
log_processor = dict(by_epoch=False)
