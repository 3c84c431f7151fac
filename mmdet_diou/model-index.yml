# What `mim list`, `mim search` and `mim download` read. The paths are those of the installed package,
# which contains configs/.
#
# `mim download` fails for a model without `Weights`. It downloads nothing if the last component of
# that URL names something in the destination directory, as an empty component does. So each model
# without a checkpoint has `Weights: not published/`, for which mim writes only the config.
Import:
  - configs/diou/metafile.yml
  - configs/diou_faster_rcnn/metafile.yml
  - configs/diou_ssd/metafile.yml
  - configs/diou_yolov3/metafile.yml
  - configs/feature_nms/metafile.yml
  - configs/small/metafile.yml
