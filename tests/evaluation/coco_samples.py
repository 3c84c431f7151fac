"""Ground truth and detections for the evaluation tests, with xywh boxes.

An object is ``(image_id, box, iscrowd[, category_id])``, and a detection is
``(image_id, box, score[, category_id])``. The default category is 1.
"""

import json

import numpy as np
import torch


def write_coco_files(directory, objects, detections, image_count=1):
    """Write an annotation file and a results file, and return their paths."""
    annotations = [
        dict(
            id=annotation_id,
            image_id=image_id,
            bbox=box,
            iscrowd=iscrowd,
            area=1,
            category_id=(*category_id, 1)[0],
        )
        for annotation_id, (image_id, box, iscrowd, *category_id) in enumerate(objects, 1)
    ]
    results = [
        dict(image_id=image_id, bbox=box, score=score, category_id=(*category_id, 1)[0])
        for image_id, box, score, *category_id in detections
    ]
    ground_truth = dict(
        info={},
        images=[dict(id=image_id) for image_id in reversed(range(image_count))],
        annotations=annotations,
        categories=[dict(id=category_id, name=str(category_id)) for category_id in (7, 1, 3, 9)],
    )
    paths = directory / 'annotations.json', directory / 'results.json'
    for path, content in zip(paths, (ground_truth, results)):
        path.write_text(json.dumps(content))
    return paths


def make_random_scenes(seed, image_count=12):
    """Make objects and detections with integer boxes and 16 scores, so that IoUs and scores tie."""
    rng = np.random.default_rng(seed)
    objects = []
    detections = []
    for image_id in range(image_count):
        for _ in range(rng.integers(8)):
            gt_box = np.append(rng.integers(20, size=2), rng.integers(8, 20, size=2))
            gt_category = int(rng.choice([1, 3, 7]))
            objects.append((image_id, gt_box.tolist(), int(rng.random() < 0.2), gt_category))
            for _ in range(rng.integers(5)):
                pred_category = gt_category if rng.random() < 0.9 else 9
                pred_box = (gt_box + rng.integers(-2, 3, size=4)).tolist()
                score = int(rng.integers(1, 17)) / 16
                detections.append((image_id, pred_box, score, pred_category))
    return objects, detections


def filter_by_image(entries, image_id):
    return [entry for entry in entries if entry[0] == image_id]


def get_xyxy_boxes(entries):
    boxes = torch.tensor([entry[1] for entry in entries]).view(-1, 4).float()
    return torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], dim=1)


def get_labels(entries):
    return torch.tensor([entry[3] for entry in entries], dtype=int)
