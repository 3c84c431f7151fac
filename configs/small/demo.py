# What `mmdet-diou demo` trains, from scratch, on the scenes that it draws into DATA_ROOT.
_base_ = './retinanet_r18_ciou_feature-nms.py'

model = dict(
    backbone=dict(
        base_channels=16,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(1, 2),
        frozen_stages=-1,
        norm_eval=False,
        init_cfg=None,
    ),
    neck=dict(in_channels=[32, 64], out_channels=48, start_level=0, num_outs=2),
    bbox_head=dict(
        in_channels=48,
        feat_channels=48,
        anchor_generator=dict(strides=[8, 16], scales_per_octave=2, ratios=[1.5]),
    ),
    test_cfg=dict(max_per_img=100),
)

train_dataloader = dict(
    batch_size=8,
    dataset=dict(
        pipeline=[step for step in _base_.train_pipeline if step['type'] != 'RandomResize']
    ),
)
test_dataloader = dict(
    batch_size=16,
    dataset=dict(
        pipeline=[
            dict(step, scale=(128, 128)) if step['type'] == 'Resize' else step
            for step in _base_.test_pipeline
        ]
    ),
)

train_cfg = dict(max_iters=1000)
# The demo evaluates by itself.
val_cfg = val_dataloader = val_evaluator = None
optim_wrapper = dict(optimizer=dict(lr=4e-3), paramwise_cfg=None)
default_hooks = dict(checkpoint=dict(interval=1000))
