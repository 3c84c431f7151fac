"""The box loss weights of the Distance-IoU paper, and of its authors' released code."""

RCNN_LOSS_WEIGHT = 12.0
SSD_LOSS_WEIGHT = 5.0
YOLOV3_CIOU_LOSS_WEIGHT = 0.5
YOLOV3_DIOU_LOSS_WEIGHT = 1.0
