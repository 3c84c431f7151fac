Collections:
  - Name: DIoU Faster R-CNN
    Metadata:
      Training Data: COCO
    Paper:
      Title: 'Distance-IoU Loss: Faster and Better Learning for Bounding Box Regression'
    README: configs/diou_faster_rcnn/README.md

Models:
  - Name: faster-rcnn_r50-caffe_fpn_ciou_8xb2-90k_coco
    In Collection: DIoU Faster R-CNN
    Config: configs/diou_faster_rcnn/faster-rcnn_r50-caffe_fpn_ciou_8xb2-90k_coco.py
    Weights: not published/
  - Name: faster-rcnn_r50-caffe_fpn_ciou_diou-nms_8xb2-90k_coco
    In Collection: DIoU Faster R-CNN
    Config: configs/diou_faster_rcnn/faster-rcnn_r50-caffe_fpn_ciou_diou-nms_8xb2-90k_coco.py
    Weights: not published/
  - Name: faster-rcnn_r50-caffe_fpn_diou_8xb2-90k_coco
    In Collection: DIoU Faster R-CNN
    Config: configs/diou_faster_rcnn/faster-rcnn_r50-caffe_fpn_diou_8xb2-90k_coco.py
    Weights: not published/
  - Name: faster-rcnn_r50-caffe_fpn_giou_8xb2-90k_coco
    In Collection: DIoU Faster R-CNN
    Config: configs/diou_faster_rcnn/faster-rcnn_r50-caffe_fpn_giou_8xb2-90k_coco.py
    Weights: not published/
  - Name: faster-rcnn_r50-caffe_fpn_iou_8xb2-90k_coco
    In Collection: DIoU Faster R-CNN
    Config: configs/diou_faster_rcnn/faster-rcnn_r50-caffe_fpn_iou_8xb2-90k_coco.py
    Weights: not published/
