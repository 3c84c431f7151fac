_base_ = 'mmdet::pascal_voc/ssd300_voc0712.py'
custom_imports = dict(imports=['mmdet_diou'])

widths = [512, 1024, 2048, 512, 256, 256]  # three stages of the backbone, and three extra blocks
model = dict(
    backbone=dict(
        _delete_=True,
        type='ResNet',
        depth=50,
        out_indices=(1, 2, 3),
        norm_eval=False,
        init_cfg=dict(type='Pretrained', checkpoint='torchvision://resnet50'),
    ),
    neck=[
        dict(
            type='SSDNeck',
            in_channels=widths[:3],
            out_channels=widths,
            level_strides=(2, 2, 1),
            level_paddings=(1, 1, 0),
            l2_norm_scale=None,
        ),
        dict(
            type='FPN',
            in_channels=widths,
            out_channels=256,
            num_outs=6,
            norm_cfg=dict(type='BN'),
            act_cfg=dict(type='ReLU'),
        ),
    ],
    bbox_head=dict(
        type='mmdet_diou.IoUSSDHead',
        in_channels=[256] * 6,
        anchor_generator=dict(
            min_sizes=[30, 60, 111, 162, 213, 264], max_sizes=[60, 111, 162, 213, 264, 315]
        ),
        loss_bbox=dict(type='mmdet_diou.IoULoss', loss_weight=5.0),
    ),
    test_cfg=dict(score_thr=0.01, nms=dict(type='greedy_nms', iou_threshold=0.45)),
)

train_dataloader = dict(
    batch_size=32,
    num_workers=8,
    sampler=dict(type='InfiniteSampler'),
    batch_sampler=None,
    dataset=dict(times=1),
)
val_evaluator = test_evaluator = dict(
    _delete_=True, type='mmdet_diou.VOCRangeMetric', eval_mode='11points', plus_one=False
)

train_cfg = dict(_delete_=True, type='IterBasedTrainLoop', max_iters=120000, val_interval=10000)
param_scheduler = [dict(type='MultiStepLR', by_epoch=False, milestones=[80000, 100000], gamma=0.1)]
auto_scale_lr = dict(base_batch_size=32)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=10000))
log_processor = dict(by_epoch=False)
