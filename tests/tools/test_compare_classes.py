import numpy as np
import pytest
import torch
from mmengine.config import ConfigDict

from mmdet_diou.tools.checkpoint import read_weights
from mmdet_diou.tools.compare.class_names import map_labels
from tests.tools.compare_runs import (
    capture_error,
    get_greedy_ap,
    read_results,
    run_coco_test_loop,
    write_json,
)

CATEGORY_IDS = dict(figure=1, tree=2, car=3)
ORDERED = ('figure', 'tree', 'car')
REVERSED = ORDERED[::-1]
BY_NAME = 'mmdet_diou.CocoFolderDataset'


@pytest.fixture
def three_class_checkpoint(demo_checkpoint, tmp_path):
    """The demo's detector, which predicts figures as label 0, and never labels 1 and 2."""
    weights = read_weights(str(demo_checkpoint))
    for name in ('bbox_head.retina_cls.weight', 'bbox_head.retina_cls.bias'):
        weights[name] = weights[name].repeat_interleave(3, dim=0)
    weights['bbox_head.retina_cls.bias'].view(-1, 3)[:, 1:] = -100
    torch.save(weights, tmp_path / 'three_classes.pth')
    return tmp_path / 'three_classes.pth'


@pytest.fixture
def configure_classes(demo_cfg, annotations, tmp_path):
    def configure(dataset_type, declared_order, train_order, test_order, evaluator_options):
        demo_cfg.model.bbox_head.num_classes = 3
        for split, order in dict(train=train_order, test=test_order).items():
            ann_file = tmp_path / f'{split}.json'
            if order:
                categories = [dict(id=CATEGORY_IDS[name], name=name) for name in order]
                write_json(ann_file, dict(annotations, categories=categories))
            demo_cfg[f'{split}_dataloader'].dataset.update(
                type=dataset_type, ann_file=str(ann_file), metainfo=dict(classes=declared_order)
            )
        demo_cfg.test_evaluator.update({'ann_file': str(ann_file), **evaluator_options})
        return demo_cfg

    return configure


@pytest.mark.parametrize(
    ('dataset_type', 'declared_order', 'train_order', 'evaluator_options', 'test_order', 'status'),
    [
        (BY_NAME, ORDERED, ORDERED, {}, REVERSED, 'different'),
        ('CocoDataset', ORDERED, ORDERED, {}, REVERSED, 'different'),
        ('CocoDataset', ORDERED, ORDERED, dict(ann_file=None), REVERSED, 'different'),
        ('CocoDataset', REVERSED, ORDERED, {}, REVERSED, 'different'),
        ('CocoDataset', ORDERED, None, {}, ('car', 'figure'), 'different'),
        (BY_NAME, ORDERED, ORDERED, dict(sort_categories=True), REVERSED, 'verified'),
        ('CocoDataset', REVERSED, None, dict(sort_categories=True), REVERSED, 'verified'),
        # `CocoDataset` ignores the order of `metainfo.classes`.
        ('CocoDataset', REVERSED, ORDERED, {}, ORDERED, 'verified'),
        ('CocoDataset', REVERSED, None, dict(ann_file=None), ORDERED, 'verified'),
    ],
)
def test_compare_maps_classes_by_name(
    demo_directory,
    three_class_checkpoint,
    configure_classes,
    compare_config,
    capsys,
    dataset_type,
    declared_order,
    train_order,
    evaluator_options,
    test_order,
    status,
):
    cfg = configure_classes(
        dataset_type, declared_order, train_order, test_order, evaluator_options
    )
    results = compare_config(cfg, three_class_checkpoint)
    assert get_greedy_ap(results) == get_greedy_ap(read_results(demo_directory))
    check = results['evaluator_check']
    assert check['status'] == status
    assert check['mim_test'] == run_coco_test_loop(cfg, three_class_checkpoint)
    message = "label 0 is 'figure' for the detector, but 'car' for the evaluator"
    assert (message in capsys.readouterr().out) == (status == 'different')


def test_compare_maps_classes_by_name_for_each_part_of_concat_dataset(
    demo_directory, three_class_checkpoint, configure_classes, compare_config
):
    cfg = configure_classes('CocoDataset', ORDERED, ORDERED, REVERSED, dict(ann_file=None))
    dataset = cfg.test_dataloader.dataset
    datasets = [
        dict(dataset, indices=list(range(8))),
        dict(dataset, indices=list(range(8, 15)), ann_file=cfg.train_dataloader.dataset.ann_file),
    ]
    cfg.test_dataloader.dataset = ConfigDict(type='ConcatDataset', datasets=datasets)
    results = compare_config(cfg, three_class_checkpoint)
    assert get_greedy_ap(results) == get_greedy_ap(read_results(demo_directory))


def test_compare_rejects_other_class_order_without_training_annotations(
    three_class_checkpoint, configure_classes, compare_config, capsys
):
    cfg = configure_classes('CocoDataset', ORDERED, None, REVERSED, {})
    message = capture_error(capsys, compare_config, cfg, three_class_checkpoint)
    assert 'another class order: it predicts label 0' in message
    assert "'figure', whose label is 2" in message


@pytest.mark.parametrize(
    ('source_names', 'detector_names', 'expected'),
    [
        ('cab', 'abc', [2, 0, 1]),
        ('aab', 'aab', [0, 1, 2]),
        ('aab', 'ab', [0, 0, 1]),
        ('xb', 'ab', [0, 1]),  # a renamed class
        ('xa', 'ab', [2, 0]),  # an unknown class
    ],
)
def test_map_labels_follows_names(source_names, detector_names, expected):
    np.testing.assert_equal(map_labels(tuple(source_names), tuple(detector_names)), expected)
