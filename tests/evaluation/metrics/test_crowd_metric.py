import json

import numpy as np
import pytest
import torch
from mmdet.evaluation import CrowdHumanMetric
from mmengine.evaluator import Evaluator

from mmdet_diou import CrowdMetric
from mmdet_diou.evaluation import evaluate
from tests.evaluation.coco_samples import (
    filter_by_image,
    get_labels,
    get_xyxy_boxes,
    make_random_scenes,
    write_coco_files,
)


def make_pred_instances(detections):
    scores = torch.tensor([entry[2] for entry in detections])
    return dict(bboxes=get_xyxy_boxes(detections), labels=get_labels(detections), scores=scores)


def test_crowd_metric_equals_evaluate(tmp_path):
    objects, detections = make_random_scenes(1)
    evaluator = Evaluator(dict(type='mmdet_diou.CrowdMetric', clip_to_image=False))
    for image_id in reversed(range(12)):
        image_objects = filter_by_image(objects, image_id)
        instances = [
            dict(bbox=box.tolist(), ignore_flag=entry[2], bbox_label=entry[3])
            for entry, box in zip(image_objects, get_xyxy_boxes(image_objects))
        ]
        pred_instances = make_pred_instances(filter_by_image(detections, image_id))
        sample = dict(img_id=image_id, instances=instances, pred_instances=pred_instances)
        evaluator.process([sample])
    metrics = evaluate(*write_coco_files(tmp_path, objects, detections, image_count=12))
    expected = {f'crowd/{name}': value for name, value in metrics.items()}
    assert evaluator.evaluate(12) == pytest.approx(expected)


def test_crowd_metric_reports_unknown_option_and_missing_ground_truth():
    with pytest.raises(TypeError, match=r"no option 'ann_file'.*_delete_=True"):
        CrowdMetric(ann_file='val.json')
    with pytest.raises(ValueError, match="add 'instances' to the meta_keys"):
        CrowdMetric().process({}, [dict(pred_instances=make_pred_instances([]), gt_instances={})])


def make_sample(image_id, gt_boxes, pred_boxes, scores, ignore_flags=None):
    """Make a sample of 300 x 200 pixels from xyxy boxes."""
    instances = [
        dict(bbox=list(box), bbox_label=0, ignore_flag=flag)
        for box, flag in zip(gt_boxes, ignore_flags or [0] * len(gt_boxes))
    ]
    pred_instances = dict(
        bboxes=torch.tensor(pred_boxes, dtype=torch.float32),
        scores=torch.tensor(scores, dtype=torch.float32),
        labels=torch.zeros(len(scores), dtype=int),
    )
    return dict(
        img_id=image_id, ori_shape=(200, 300), instances=instances, pred_instances=pred_instances
    )


def evaluate_samples(metric, samples):
    metric.process({}, samples)
    return {key.split('/')[1]: value for key, value in metric.evaluate(len(samples)).items()}


FULL_BOXES = [[10, 20, 60, 170], [110, 100, 160, 250], [210, 140, 260, 290]]
CLIPPED_BOXES = [[10, 20, 60, 170], [110, 100, 160, 200], [210, 140, 260, 200]]


@pytest.mark.parametrize('boxes', [(FULL_BOXES, CLIPPED_BOXES), (CLIPPED_BOXES, FULL_BOXES)])
def test_crowd_metric_clips_ground_truth_and_detections(boxes):
    samples = [make_sample(0, *boxes, [0.9, 0.8, 0.7])]
    clipped = evaluate_samples(CrowdMetric(), samples)
    unclipped = evaluate_samples(CrowdMetric(clip_to_image=False), samples)
    assert [clipped['AP50'], clipped['AP75']] == pytest.approx([1, 1])
    # The IoUs are 1, 2/3 and 0.4.
    assert [unclipped['AP50'], unclipped['AP75']] == pytest.approx([2 / 3, 1 / 3])


def test_crowd_metric_warns_without_image_size():
    sample = make_sample(0, FULL_BOXES, FULL_BOXES, [0.9, 0.8, 0.7])
    del sample['ori_shape']
    with pytest.warns(UserWarning, match="add 'ori_shape' to the meta_keys"):
        CrowdMetric().process({}, [sample])


def test_crowd_metric_accepts_mixed_id_types():
    samples = [
        make_sample(image_id, FULL_BOXES[:2], FULL_BOXES[:1], [0.9]) for image_id in ('a', 1, 1)
    ]
    assert evaluate_samples(CrowdMetric(), samples)['AP50'] == 0.5


def test_crowd_metric_agrees_with_mmdet_crowdhuman_metric(tmp_path):
    """About a third of the boxes reach outside the image, and a tenth are ignore regions."""
    rng = np.random.default_rng(0)
    samples = []
    lines = []
    for image_id in map(str, range(150)):
        corners = rng.uniform((-20, -40), (270, 150), (8, 2))
        gt_boxes = np.hstack([corners, corners + rng.uniform((30, 60), (50, 130), (8, 2))])
        errors = rng.uniform(0, 12, 8)
        pred_boxes = gt_boxes + rng.normal(size=(8, 4)) * errors[:, None]
        pred_boxes[:, 1::2] = pred_boxes[:, 1::2].clip(0, 200)
        ignore_flags = (rng.random(8) < 0.1).tolist()
        scores = 1 - errors / 20 - rng.uniform(0, 0.3, 8)
        samples.append(make_sample(image_id, gt_boxes, pred_boxes, scores, ignore_flags))
        records = [
            dict(tag='person', fbox=box, hbox=box, extra=dict(ignore=int(flag)))
            for box, flag in zip(
                np.hstack([corners, gt_boxes[:, 2:] - corners]).tolist(), ignore_flags
            )
        ]
        lines.append(json.dumps(dict(ID=image_id, gtboxes=records)))
    (tmp_path / 'val.odgt').write_text('\n'.join(lines))

    reference = CrowdHumanMetric(str(tmp_path / 'val.odgt'), metric=['AP', 'MR'])
    expected = evaluate_samples(reference, samples)
    actual = evaluate_samples(CrowdMetric(), samples)
    # It integrates the precision itself, not its envelope, and from the first detection on.
    assert actual['AP50'] == pytest.approx(expected['mAP'], abs=0.003)
    assert actual['MR'] == pytest.approx(expected['mMR'], abs=0.003)
    assert (
        evaluate_samples(CrowdMetric(clip_to_image=False), samples)['AP50'] < actual['AP50'] - 0.03
    )
