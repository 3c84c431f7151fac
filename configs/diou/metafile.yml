Collections:
  - Name: DIoU on MMDetection detectors
    Metadata:
      Training Data: COCO
    Paper:
      Title: 'Distance-IoU Loss: Faster and Better Learning for Bounding Box Regression'
    README: configs/diou/README.md

Models:
  - Name: faster-rcnn_r50_fpn_ciou_1x_coco
    In Collection: DIoU on MMDetection detectors
    Config: configs/diou/faster-rcnn_r50_fpn_ciou_1x_coco.py
    Weights: not published/
  - Name: faster-rcnn_r50_fpn_ciou_diou-nms_1x_coco
    In Collection: DIoU on MMDetection detectors
    Config: configs/diou/faster-rcnn_r50_fpn_ciou_diou-nms_1x_coco.py
    Weights: not published/
  - Name: faster-rcnn_r50_fpn_diou-nms_1x_coco
    In Collection: DIoU on MMDetection detectors
    Config: configs/diou/faster-rcnn_r50_fpn_diou-nms_1x_coco.py
    Weights: not published/
  - Name: faster-rcnn_r50_fpn_diou_1x_coco
    In Collection: DIoU on MMDetection detectors
    Config: configs/diou/faster-rcnn_r50_fpn_diou_1x_coco.py
    Weights: not published/
  - Name: faster-rcnn_r50_fpn_giou_1x_coco
    In Collection: DIoU on MMDetection detectors
    Config: configs/diou/faster-rcnn_r50_fpn_giou_1x_coco.py
    Weights: not published/
  - Name: faster-rcnn_r50_fpn_greedy-nms_1x_coco
    In Collection: DIoU on MMDetection detectors
    Config: configs/diou/faster-rcnn_r50_fpn_greedy-nms_1x_coco.py
    Weights: not published/
  - Name: faster-rcnn_r50_fpn_iou_1x_coco
    In Collection: DIoU on MMDetection detectors
    Config: configs/diou/faster-rcnn_r50_fpn_iou_1x_coco.py
    Weights: not published/
  - Name: retinanet_r50_fpn_ciou_1x_coco
    In Collection: DIoU on MMDetection detectors
    Config: configs/diou/retinanet_r50_fpn_ciou_1x_coco.py
    Weights: not published/
  - Name: retinanet_r50_fpn_ciou_diou-nms_1x_coco
    In Collection: DIoU on MMDetection detectors
    Config: configs/diou/retinanet_r50_fpn_ciou_diou-nms_1x_coco.py
    Weights: not published/
  - Name: retinanet_r50_fpn_diou-nms_1x_coco
    In Collection: DIoU on MMDetection detectors
    Config: configs/diou/retinanet_r50_fpn_diou-nms_1x_coco.py
    Weights: not published/
  - Name: retinanet_r50_fpn_diou_1x_coco
    In Collection: DIoU on MMDetection detectors
    Config: configs/diou/retinanet_r50_fpn_diou_1x_coco.py
    Weights: not published/
  - Name: retinanet_r50_fpn_giou_1x_coco
    In Collection: DIoU on MMDetection detectors
    Config: configs/diou/retinanet_r50_fpn_giou_1x_coco.py
    Weights: not published/
  - Name: retinanet_r50_fpn_greedy-nms_1x_coco
    In Collection: DIoU on MMDetection detectors
    Config: configs/diou/retinanet_r50_fpn_greedy-nms_1x_coco.py
    Weights: not published/
  - Name: retinanet_r50_fpn_iou_1x_coco
    In Collection: DIoU on MMDetection detectors
    Config: configs/diou/retinanet_r50_fpn_iou_1x_coco.py
    Weights: not published/
