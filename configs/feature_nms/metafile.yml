Collections:
  - Name: FeatureNMS
    Metadata:
      Training Data: COCO
    Paper:
      Title: 'FeatureNMS: Non-Maximum Suppression by Learning Feature Embeddings'
    README: configs/feature_nms/README.md

Models:
  - Name: retinanet_r50_fpn_feature-nms_1x_coco
    In Collection: FeatureNMS
    Config: configs/feature_nms/retinanet_r50_fpn_feature-nms_1x_coco.py
    Weights: not published/
  - Name: retinanet_r50_fpn_feature-nms_1x_crowdhuman
    In Collection: FeatureNMS
    Config: configs/feature_nms/retinanet_r50_fpn_feature-nms_1x_crowdhuman.py
    Weights: not published/
    Metadata:
      Training Data: CrowdHuman
  - Name: retinanet_r50_fpn_feature-nms_1xb4-800k_crowdhuman
    In Collection: FeatureNMS
    Config: configs/feature_nms/retinanet_r50_fpn_feature-nms_1xb4-800k_crowdhuman.py
    Weights: not published/
    Metadata:
      Training Data: CrowdHuman
