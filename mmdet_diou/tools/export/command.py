"""Export a detector with its NMS to one ONNX file, and check it in ONNX Runtime."""

from __future__ import annotations

import argparse
import copy
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from mmdet.models import BaseDetector
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm

from mmdet_diou.deploy.detector import ExportableDetector, export_to_onnx, uses_torchscript_exporter
from mmdet_diou.tools.checkpoint import load_weights, read_weights
from mmdet_diou.tools.config.inspection import find_detector, find_nms_test_cfg, find_output_head
from mmdet_diou.tools.config.loading import add_cfg_options, load_config
from mmdet_diou.tools.errors import Reason, UsageError
from mmdet_diou.utils.files import write_atomically

from .inputs import infer_image_shape, load_image, preprocess_image
from .verification import compare_with_pytorch, predict_with_pytorch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments and the handler of ``mmdet-diou export`` to its parser."""
    parser.add_argument('config', help='a path, or a built-in config such as mmdet::atss/....py')
    parser.add_argument('checkpoint', help='a path or a URL')
    parser.add_argument('-o', '--output', type=Path, required=True, help='the ONNX file to write')
    parser.add_argument(
        '--shape',
        type=int,
        nargs=2,
        metavar=('H', 'W'),
        help="the height and width of the input (default: the test pipeline's size)",
    )
    parser.add_argument(
        '--image',
        type=Path,
        metavar='FILE',
        help='the image for the check (default: the first of the test set, or random noise)',
    )
    add_cfg_options(parser, 'model.test_cfg.max_per_img=300')
    parser.set_defaults(run=_run_command)


def _run_command(args: argparse.Namespace) -> None:
    _check_packages_are_installed()
    _check_output_path(args.output, [args.config, args.checkpoint, args.image])
    cfg = load_config(args.config, args.cfg_options)
    detector = _build_detector(cfg)
    height, width = args.shape or infer_image_shape(cfg)
    shape = height, width
    if min(shape) < 1:
        raise UsageError(Reason.INVALID_ARGUMENT, f'--shape must be positive, not {height} {width}')
    module = ExportableDetector(detector, shape)
    optional_substring = None if module.predictor.nms.reads_embeddings else '.embedding.'
    load_weights(detector, read_weights(args.checkpoint), optional_substring)
    image, image_name = load_image(args.image, cfg)
    with _report_failure(f'the detector fails on an input of --shape {height} {width}'):
        images = preprocess_image(detector, image, shape)
        predict_with_pytorch(detector, images)
    with _report_failure('PyTorch cannot export this detector to ONNX'):
        model = export_to_onnx(module, images)
    with _report_failure('ONNX Runtime cannot run this detector'):
        result = compare_with_pytorch(model, detector, images)
    if result.unmatched_count:
        sys.exit(
            f'mmdet-diou: ONNX Runtime and PyTorch differ in {result.unmatched_count} detections '
            f'on {image_name}, and agree in {result.matched_count}; {args.output} was not written'
        )
    args.output.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(args.output, model)
    max_num = module.predictor.nms.max_num
    print(
        f'Wrote {args.output}: input (batch, 3, {height}, {width}), dets (batch, {max_num}, 5), '
        f'labels (batch, {max_num})'
    )
    if result.matched_count:
        print(f'ONNX Runtime matches PyTorch in {result.matched_count} detections on {image_name}')
    else:
        print(
            f'mmdet-diou: warning: {image_name} gives no detections to compare; pass an --image '
            'that has objects',
            file=sys.stderr,
        )


def _check_packages_are_installed() -> None:
    names = ['onnx', 'onnxruntime', *([] if uses_torchscript_exporter() else ['onnxscript'])]
    if missing_names := [name for name in names if find_spec(name) is None]:
        raise UsageError(
            Reason.INVALID_ARGUMENT,
            f'export requires {", ".join(missing_names)}: pip install {" ".join(missing_names)}',
        )


def _check_output_path(output: Path, input_paths: list[str | Path | None]) -> None:
    if output.is_dir():
        raise UsageError(Reason.INVALID_OUTPUT, f'--output {output} is a directory')
    if output.resolve() in [Path(path).resolve() for path in input_paths if path]:
        raise UsageError(Reason.INVALID_OUTPUT, f'--output {output} would overwrite an input')


def _build_detector(cfg: Config) -> BaseDetector:
    detector = find_detector(cfg)
    find_nms_test_cfg(detector)  # raises if the NMS is absent or fixed
    if detector.key_path != ('model',):
        raise UsageError(
            Reason.UNSUPPORTED_DETECTOR,
            f'model.type={cfg.model.type!r} wraps a detector; '
            'use a config whose model is its model.detector',
        )
    if (head := find_output_head(detector)).key_path[-1] != 'bbox_head':
        raise UsageError(
            Reason.UNSUPPORTED_DETECTOR,
            f'export supports only single-stage detectors, not {head.format_type()}; '
            'Faster R-CNN exports through MMDeploy',
        )
    with _report_failure('cannot build the model'):
        return revert_sync_batchnorm(MODELS.build(copy.deepcopy(cfg.model)))


@contextmanager
def _report_failure(message: str) -> Iterator[None]:
    """Hide warnings, and turn any exception into a ``UsageError`` with its root cause."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')
            yield
    except Exception as error:  # models and exporters raise many exception types
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        first_line = str(cause).strip().partition('\n')[0]
        raise UsageError(
            Reason.UNSUPPORTED_DETECTOR, f'{message}: {type(cause).__name__}: {first_line}'
        ) from error
