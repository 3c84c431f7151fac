"""Exports detectors to ONNX with their post-processing, directly or through MMDeploy."""
