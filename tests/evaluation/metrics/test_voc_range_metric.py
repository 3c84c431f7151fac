import pytest
import torch
from mmdet.evaluation import VOCMetric

from mmdet_diou import VOCRangeMetric


def make_instances(boxes, labels=None, **fields):
    boxes = torch.as_tensor(boxes, dtype=torch.float32).view(-1, 4)
    labels = torch.zeros(len(boxes), dtype=torch.long) if labels is None else labels
    return dict(bboxes=boxes, labels=labels, **fields)


def make_sample(gt_boxes, pred_boxes, difficult_boxes=()):
    pred_instances = make_instances(pred_boxes, scores=-torch.arange(len(pred_boxes)).float())
    return dict(
        gt_instances=make_instances(gt_boxes),
        ignored_instances=make_instances(difficult_boxes),
        pred_instances=pred_instances,
    )


def run_metric(metric, samples):
    metric.dataset_meta = dict(classes=tuple('abcd'))
    metric.process({}, samples)
    return {key.split('/')[1]: value for key, value in metric.evaluate(len(samples)).items()}


def make_random_sample():
    """Make objects of three classes, some difficult, with jittered detections and a fixed one."""
    gt_count = int(torch.randint(6, ()))
    top_left = torch.randint(100, (gt_count, 2))
    boxes = torch.cat([top_left, top_left + torch.randint(20, 80, (gt_count, 2))], dim=1).float()
    labels = torch.randint(3, (gt_count,))
    is_difficult = torch.rand(gt_count) < 0.2
    pred_boxes = torch.cat([boxes.repeat(3, 1), torch.tensor([[0, 0, 50, 50]])])
    pred_boxes += torch.randn_like(pred_boxes) * torch.rand(len(pred_boxes), 1) * 6
    pred_labels = torch.cat([labels.repeat(3), torch.randint(4, (1,))])
    return dict(
        gt_instances=make_instances(boxes[~is_difficult], labels[~is_difficult]),
        ignored_instances=make_instances(boxes[is_difficult], labels[is_difficult]),
        pred_instances=make_instances(pred_boxes, pred_labels, scores=torch.rand(len(pred_boxes))),
    )


@pytest.mark.parametrize('eval_mode', ['11points', 'area'])
def test_voc_range_metric_equals_mmdet_voc_metric(eval_mode):
    samples = [make_random_sample() for _ in range(40)]
    actual = run_metric(VOCRangeMetric(eval_mode=eval_mode), samples)
    thresholds_by_name = dict(AP50=[0.5], AP75=[0.75], AP=[k / 20 for k in range(10, 20)])
    for name, thresholds in thresholds_by_name.items():
        expected = run_metric(VOCMetric(iou_thrs=thresholds, eval_mode=eval_mode), samples)
        assert 0.1 < actual[name] == pytest.approx(expected['mAP'], abs=1e-6)


def test_voc_range_metric_matches_fewer_boxes_by_giou():
    # IoU 7569 / 12431 = 0.609; GIoU = IoU - 338 / 12769 = 0.582.
    samples = [make_sample([[0, 0, 100, 100]], [[13, 13, 113, 113]])]
    assert run_metric(VOCRangeMetric(['iou', 'giou'], plus_one=False), samples) == pytest.approx(
        dict(AP=0.3, AP50=1, AP75=0, GIoU_AP=0.2, GIoU_AP50=1, GIoU_AP75=0)
    )


@pytest.mark.parametrize(('plus_one', 'expected'), [(False, 0.5), (True, 0.6)])
def test_voc_range_metric_includes_last_pixel_with_plus_one(plus_one, expected):
    samples = [make_sample([[0, 0, 10, 7]], [[0, 0, 10, 5]])]  # IoU 5/7, or 6/8 with plus_one
    assert run_metric(VOCRangeMetric(plus_one=plus_one), samples)['AP'] == pytest.approx(expected)


@pytest.mark.parametrize(
    ('eval_mode', 'expected'), [('area', (1 + 2 / 3) / 2), ('11points', (6 + 5 * 2 / 3) / 11)]
)
def test_voc_range_metric_ignores_difficult_objects_and_penalizes_duplicates(eval_mode, expected):
    first = [0, 0, 9, 9]
    second = [20, 0, 29, 9]
    difficult = [40, 0, 49, 9]
    samples = [
        make_sample([first, second], [difficult, first, difficult, first, second], [difficult])
    ]
    assert run_metric(VOCRangeMetric(eval_mode=eval_mode), samples)['AP'] == pytest.approx(expected)


@pytest.mark.parametrize(
    'sample',
    [make_sample([], []), make_sample([[0, 0, 9, 9]], []), make_sample([], [[0, 0, 9, 9]])],
)
def test_voc_range_metric_is_zero_without_objects_or_detections(sample):
    assert run_metric(VOCRangeMetric(), [sample]) == dict(AP=0, AP50=0, AP75=0)


@pytest.mark.parametrize('options', [dict(match='diou'), dict(match=[]), dict(eval_mode='11')])
def test_voc_range_metric_rejects_invalid_options(options):
    with pytest.raises(ValueError, match=f'^{next(iter(options))} must'):
        VOCRangeMetric(**options)
