_base_ = './faster-rcnn_r50-caffe_fpn_ciou_8xb2-90k_coco.py'

model = dict(test_cfg=dict(rcnn=dict(nms=dict(type='diou_nms'))))
