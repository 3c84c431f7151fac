Collections:
  - Name: DIoU YOLOv3
    Metadata:
      Training Data: PASCAL VOC 2007 and 2012
    Paper:
      Title: 'Distance-IoU Loss: Faster and Better Learning for Bounding Box Regression'
    README: configs/diou_yolov3/README.md

Models:
  - Name: yolov3_d53_ciou_8xb8-50k_voc0712
    In Collection: DIoU YOLOv3
    Config: configs/diou_yolov3/yolov3_d53_ciou_8xb8-50k_voc0712.py
    Weights: not published/
  - Name: yolov3_d53_ciou_diou-nms_8xb8-50k_voc0712
    In Collection: DIoU YOLOv3
    Config: configs/diou_yolov3/yolov3_d53_ciou_diou-nms_8xb8-50k_voc0712.py
    Weights: not published/
  - Name: yolov3_d53_diou_8xb8-50k_voc0712
    In Collection: DIoU YOLOv3
    Config: configs/diou_yolov3/yolov3_d53_diou_8xb8-50k_voc0712.py
    Weights: not published/
  - Name: yolov3_d53_giou_8xb8-50k_voc0712
    In Collection: DIoU YOLOv3
    Config: configs/diou_yolov3/yolov3_d53_giou_8xb8-50k_voc0712.py
    Weights: not published/
  - Name: yolov3_d53_iou_8xb8-50k_voc0712
    In Collection: DIoU YOLOv3
    Config: configs/diou_yolov3/yolov3_d53_iou_8xb8-50k_voc0712.py
    Weights: not published/
