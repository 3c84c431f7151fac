"""``mmdet-diou export``: a detector as one ONNX file."""
