# MMDetection's RetinaNet and its 12 epochs, with FeatureNMS, on CrowdHuman's visible boxes.
_base_ = './retinanet_r50_fpn_feature-nms_1x_coco.py'

import os

model = dict(
    bbox_head=dict(num_classes=1, anchor_generator=dict(ratios=[1.0, 2.0, 3.0])),
    train_cfg=dict(assigner=dict(ignore_iof_thr=0.5)),
    test_cfg=dict(score_thr=0.01, max_per_img=1000),
)

crowdhuman = dict(
    type='mmdet_diou.OdgtDataset',
    data_root=os.environ.get('DATA_ROOT', 'data/CrowdHuman'),
    data_prefix=dict(img='Images'),
    box='visible',
)
train_dataloader = dict(dataset=dict(crowdhuman, ann_file='annotation_train.odgt'))
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(1333, 800), keep_ratio=True),
    dict(
        type='PackDetInputs',
        meta_keys=('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor', 'instances'),
    ),
]
val_dataloader = test_dataloader = dict(
    dataset=dict(crowdhuman, ann_file='annotation_val.odgt', pipeline=test_pipeline)
)
val_evaluator = test_evaluator = dict(_delete_=True, type='mmdet_diou.CrowdMetric')
