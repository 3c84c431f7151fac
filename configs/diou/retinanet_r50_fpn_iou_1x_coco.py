_base_ = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmdet_diou'])

model = dict(
    bbox_head=dict(
        reg_decoded_bbox=True, loss_bbox=dict(type='mmdet_diou.IoULoss', loss_weight=2.0)
    )
)
