_base_ = 'mmdet::yolo/yolov3_d53_8xb8-ms-608-273e_coco.py'
custom_imports = dict(imports=['mmdet_diou'])

model = dict(
    data_preprocessor=dict(
        batch_augments=[
            dict(type='BatchSyncRandomResize', random_size_range=(320, 608), interval=10)
        ]
    ),
    backbone=dict(norm_eval=False),
    bbox_head=dict(
        type='mmdet_diou.IoUYOLOV3Head',
        num_classes=20,
        divide_by_batch=True,
        clip_to_image=True,
        loss_bbox=dict(type='mmdet_diou.IoULoss', loss_weight=0.5),
    ),
    # Darknet thresholds objectness times class score. Neither factor is below their product.
    test_cfg=dict(
        conf_thr=0.005,
        score_thr=0.005,
        nms_pre=10000,
        max_per_img=1000,
        nms=dict(type='greedy_nms', iou_threshold=0.45, score_threshold=0.005),
    ),
)

letterbox = [
    dict(type='Resize', scale=(608, 608), keep_ratio=True),
    dict(type='Pad', size=(608, 608), pad_val=dict(img=(127, 127, 127))),
]
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='Expand', mean=(127, 127, 127), ratio_range=(1, 2)),
    dict(type='MinIoURandomCrop', min_ious=(0.4, 0.5, 0.6, 0.7, 0.8, 0.9), min_crop_size=0.3),
    dict(type='RandomFlip', prob=0.5),
    dict(type='PhotoMetricDistortion'),
    *letterbox,
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    *letterbox,
    dict(type='LoadAnnotations', with_bbox=True),
    dict(
        type='PackDetInputs',
        meta_keys=('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor'),
    ),
]

voc = dict(type='VOCDataset', data_root='data/VOCdevkit/')
train_dataloader = dict(
    sampler=dict(type='InfiniteSampler'),
    batch_sampler=None,
    dataset=dict(
        _delete_=True,
        type='ConcatDataset',
        ignore_keys=['dataset_type'],
        datasets=[
            dict(
                voc,
                ann_file=f'{year}/ImageSets/Main/trainval.txt',
                data_prefix=dict(sub_data_root=f'{year}/'),
                filter_cfg=dict(filter_empty_gt=True),
                pipeline=train_pipeline,
            )
            for year in ('VOC2007', 'VOC2012')
        ],
    ),
)
val_dataloader = test_dataloader = dict(
    dataset=dict(
        voc,
        _delete_=True,
        ann_file='VOC2007/ImageSets/Main/test.txt',
        data_prefix=dict(sub_data_root='VOC2007/'),
        test_mode=True,
        pipeline=test_pipeline,
    )
)
val_evaluator = test_evaluator = dict(
    _delete_=True, type='mmdet_diou.VOCRangeMetric', match=['iou', 'giou'], eval_mode='area'
)

train_cfg = dict(_delete_=True, type='IterBasedTrainLoop', max_iters=50000, val_interval=5000)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.001, by_epoch=False, end=1000),
    dict(type='MultiStepLR', by_epoch=False, milestones=[40000, 45000], gamma=0.1),
]
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=5000))
log_processor = dict(by_epoch=False)
