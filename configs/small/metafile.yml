Collections:
  - Name: Small detectors
    README: configs/small/README.md

Models:
  - Name: demo
    In Collection: Small detectors
    Config: configs/small/demo.py
    Weights: not published/
  - Name: retinanet_r18_ciou_diou-nms
    In Collection: Small detectors
    Config: configs/small/retinanet_r18_ciou_diou-nms.py
    Weights: not published/
  - Name: retinanet_r18_ciou_feature-nms
    In Collection: Small detectors
    Config: configs/small/retinanet_r18_ciou_feature-nms.py
    Weights: not published/
