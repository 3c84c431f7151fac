"""Times ``mmdet-diou compare`` on generated candidates: ``python -m benchmarks.compare``.

It needs Linux, whose ``/proc`` tells how much memory the worker processes share.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image

from .coco_scenes import HEIGHT, NUM_CLASSES, WIDTH, convert_to_corners, make_objects

_SAMPLING_INTERVAL_SECONDS = 0.5  # a sample takes some 20 ms of CPU time
_CLI_SCRIPT = 'from mmdet_diou.tools.cli import main; main()'


class ResourceUsage(NamedTuple):
    """What a process and its descendants have used together."""

    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int


def write_inputs(directory: Path, image_count: int, candidate_count: int) -> tuple[Path, Path]:
    """Write a dataset, and a config and a checkpoint of ``SceneDetector``.

    Args:
        directory: An existing output directory.
        image_count: The number of test images. They share one blank file.
        candidate_count: The number of candidates per image.

    Returns:
        The paths of the config and of the checkpoint.
    """
    Image.new('RGB', (WIDTH, HEIGHT), 'white').save(directory / 'image.jpg')
    class_names = [f'class {label}' for label in range(NUM_CLASSES)]
    annotations: list[dict] = []
    for image_id in range(image_count):
        boxes, labels = make_objects(image_id)
        for (x1, y1, x2, y2), label in zip(convert_to_corners(boxes).tolist(), labels.tolist()):
            ids = dict(id=len(annotations) + 1, image_id=image_id, category_id=label)
            geometry = dict(bbox=[x1, y1, x2 - x1, y2 - y1], area=(x2 - x1) * (y2 - y1))
            annotations.append(dict(ids, **geometry, iscrowd=int(len(annotations) % 80 == 79)))
    image = dict(file_name='image.jpg', width=WIDTH, height=HEIGHT)
    content = dict(
        images=[dict(image, id=image_id) for image_id in range(image_count)],
        annotations=annotations,
        categories=[dict(id=label, name=name) for label, name in enumerate(class_names)],
    )
    ann_file = directory / 'annotations.json'
    ann_file.write_text(json.dumps(content))

    dataset = dict(
        type='CocoDataset',
        ann_file=str(ann_file),
        data_prefix=dict(img=str(directory)),
        metainfo=dict(classes=class_names),
        test_mode=True,
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='PackDetInputs', meta_keys=('img_id', 'img_path', 'ori_shape')),
        ],
    )
    config = dict(
        default_scope='mmdet',
        custom_imports=dict(imports=['benchmarks.scene_detector']),
        model=dict(
            type='SceneDetector',
            candidate_count=candidate_count,
            bbox_head=dict(type='RetinaHead', num_classes=NUM_CLASSES),
            test_cfg=dict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=100),
        ),
        test_dataloader=dict(batch_size=1, dataset=dataset),
        test_evaluator=dict(type='CocoMetric', ann_file=str(ann_file)),
    )
    config_path, checkpoint_path = directory / 'config.py', directory / 'checkpoint.pth'
    config_path.write_text(''.join(f'{key} = {value!r}\n' for key, value in config.items()))
    torch.save(dict(unused=torch.zeros(1)), checkpoint_path)
    return config_path, checkpoint_path


def measure_command(command: list[str]) -> ResourceUsage:
    """Run a command, and sample the memory of its processes.

    Raises:
        subprocess.CalledProcessError: If its exit status is not 0.
    """
    start_time, start_times = time.perf_counter(), os.times()
    peak_bytes = 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, _read_resident_bytes(process.pid))
            time.sleep(_SAMPLING_INTERVAL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    times = os.times()
    cpu_seconds = times.children_user + times.children_system
    cpu_seconds -= start_times.children_user + start_times.children_system
    return ResourceUsage(time.perf_counter() - start_time, cpu_seconds, peak_bytes)


def _read_resident_bytes(process_id: int) -> int:
    """Count each page of a process and its children once, with the mapped libraries."""
    anonymous_kib = file_kib = 0
    with suppress(OSError, KeyError):  # a process has just exited
        children = Path(f'/proc/{process_id}/task/{process_id}/children').read_text().split()
        for member_id in (process_id, *children):
            text = Path(f'/proc/{member_id}/smaps_rollup').read_text()
            sizes = {name: int(kib) for name, kib in re.findall(r'(\w+): +(\d+) kB', text)}
            anonymous_kib += sizes['Pss_Anon']
            file_kib = max(file_kib, sizes['Rss'] - sizes['Anonymous'])
    return 1024 * (anonymous_kib + file_kib)


def main() -> None:
    """Run ``compare`` twice, and print the time and the memory of each run."""
    parser = argparse.ArgumentParser(
        description=__doc__, epilog='Other options, such as --workers, are passed to compare.'
    )
    parser.add_argument('--images', type=int, default=5000, help='(default: %(default)s)')
    parser.add_argument(
        '--candidates', type=int, default=3000, help='per image (default: %(default)s)'
    )
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as directory:
        paths = write_inputs(Path(directory), args.images, args.candidates)
        command = [sys.executable, '-c', _CLI_SCRIPT, 'compare', *map(str, paths)]
        command += ['--work-dir', directory, '--device', 'cpu', *options]
        names = 'with the generation of the cache and pycocotools', 'from the cache'
        usages = {name: measure_command(command) for name in names}
    print(f'\n{args.images:,} images × {args.candidates:,} candidates, {NUM_CLASSES} classes')
    for name, usage in usages.items():
        print(
            f'{name}: {usage.wall_seconds:.0f} s, {usage.cpu_seconds:.0f} s of CPU time, '
            f'{usage.peak_bytes / 1e9:.2f} GB'
        )


if __name__ == '__main__':
    main()
