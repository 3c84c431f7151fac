Collections:
  - Name: DIoU SSD
    Metadata:
      Training Data: PASCAL VOC 2007 and 2012
    Paper:
      Title: 'Distance-IoU Loss: Faster and Better Learning for Bounding Box Regression'
    README: configs/diou_ssd/README.md

Models:
  - Name: ssd300_r50_fpn_ciou_1xb32-120k_voc0712
    In Collection: DIoU SSD
    Config: configs/diou_ssd/ssd300_r50_fpn_ciou_1xb32-120k_voc0712.py
    Weights: not published/
  - Name: ssd300_r50_fpn_ciou_diou-nms_1xb32-120k_voc0712
    In Collection: DIoU SSD
    Config: configs/diou_ssd/ssd300_r50_fpn_ciou_diou-nms_1xb32-120k_voc0712.py
    Weights: not published/
  - Name: ssd300_r50_fpn_diou_1xb32-120k_voc0712
    In Collection: DIoU SSD
    Config: configs/diou_ssd/ssd300_r50_fpn_diou_1xb32-120k_voc0712.py
    Weights: not published/
  - Name: ssd300_r50_fpn_giou_1xb32-120k_voc0712
    In Collection: DIoU SSD
    Config: configs/diou_ssd/ssd300_r50_fpn_giou_1xb32-120k_voc0712.py
    Weights: not published/
  - Name: ssd300_r50_fpn_iou_1xb32-120k_voc0712
    In Collection: DIoU SSD
    Config: configs/diou_ssd/ssd300_r50_fpn_iou_1xb32-120k_voc0712.py
    Weights: not published/
