# A RetinaNet that trains on a CPU in minutes, from the COCO-format directory that DATA_ROOT names.
_base_ = 'mmdet::retinanet/retinanet_r18_fpn_1x_coco.py'
custom_imports = dict(imports=['mmdet_diou'])

import os

from mmdet_diou.datasets import describe_folder

if 'DATA_ROOT' in os.environ:
    train_set, val_set = describe_folder(os.environ['DATA_ROOT'])
    num_classes = len(train_set['metainfo']['classes'])
else:  # COCO in data/coco, like MMDetection's config
    train_set, val_set, num_classes = {}, {}, 80

model = dict(
    backbone=dict(
        init_cfg=dict(
            checkpoint='https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors'
        )
    ),
    neck=dict(out_channels=64, add_extra_convs='on_output'),
    bbox_head=dict(
        num_classes=num_classes,
        in_channels=64,
        feat_channels=64,
        stacked_convs=2,
        norm_cfg=dict(type='GN', num_groups=8),
        anchor_generator=dict(octave_base_scale=3),
        reg_decoded_bbox=True,
        loss_bbox=dict(type='mmdet_diou.CIoULoss', loss_weight=2.0),
    ),
    train_cfg=dict(assigner=dict(ignore_iof_thr=0.5)),
    test_cfg=dict(nms=dict(type='diou_nms'), max_per_img=300),
)

train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='RandomResize', scale=(512, 512), ratio_range=(0.75, 1.25), keep_ratio=True),
    dict(type='RandomFlip', prob=0.5),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(512, 512), keep_ratio=True),
    dict(
        type='PackDetInputs',
        meta_keys=('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor', 'instances'),
    ),
]
train_dataloader = dict(
    batch_size=4,
    num_workers=0,
    persistent_workers=False,
    sampler=dict(type='InfiniteSampler'),
    dataset=dict(train_set, pipeline=train_pipeline),
)
val_dataloader = test_dataloader = dict(
    num_workers=0, persistent_workers=False, dataset=dict(val_set, pipeline=test_pipeline)
)
# The ground truth comes from the dataset, with its labels.
val_evaluator = test_evaluator = dict(ann_file=None)

# Counted in steps, so that a run takes equally long on any dataset.
train_cfg = dict(_delete_=True, type='IterBasedTrainLoop', max_iters=800, val_interval=400)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type='AdamW', lr=1e-3, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.25))),
    clip_grad=dict(max_norm=10),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.01, by_epoch=False, end=50),
    dict(type='CosineAnnealingLR', by_epoch=False),
]
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=400))
log_processor = dict(by_epoch=False)
randomness = dict(seed=0)
