"""`adapt --data`: classes, data loaders, evaluators and splits."""

import json

import pytest
import torch
from mmdet.registry import DATASETS
from mmengine.config import Config
from mmengine.runner import Runner

from mmdet_diou.tools import cli
from mmdet_diou.tools.errors import Reason
from tests.tools.adapt_runs import load_adapt_output, run_rejected_adapt, write_config
from tests.tools.user_datasets import (
    adapt_builtin,
    get_builtin_path,
    write_coco_file,
    write_dataset,
    write_odgt_file,
)

RETINANET = 'retinanet_r18_fpn_1x_coco'


@pytest.fixture
def data_directory(tmp_path):
    return write_dataset(tmp_path / 'data')


def build_dataset(cfg, split, **options):
    return DATASETS.build(dict(cfg[f'{split}_dataloader'].dataset, serialize_data=False, **options))


def list_image_ids(cfg, split):
    return {image['img_id'] for image in build_dataset(cfg, split).data_list}


def evaluate_predictions(cfg, boxes, labels):
    """Evaluate the same predictions for each test image, with the config's evaluator."""
    dataset = build_dataset(cfg, 'test')
    evaluator = Runner.build_evaluator(None, cfg.test_evaluator)
    evaluator.dataset_meta = dataset.metainfo
    predictions = dict(
        bboxes=torch.tensor(boxes).float(),
        labels=torch.tensor(labels),
        scores=torch.ones(len(labels)),
    )
    for index in range(len(dataset)):
        evaluator.process(
            [dict(dataset[index]['data_samples'].to_dict(), pred_instances=predictions)]
        )
    return evaluator.evaluate(len(dataset))


@pytest.mark.parametrize('name', [RETINANET, 'faster-rcnn_r50_fpn_32xb2-1x_openimages'])
def test_evaluator_matches_classes_by_name(tmp_path, name):
    # The validation file has one dog, which is its first category and the detector's second.
    directory = write_dataset(tmp_path / 'data', object_count=1)
    cfg = adapt_builtin(tmp_path, name, '--data', directory)
    assert evaluate_predictions(cfg, [[8, 8, 40, 48]], [1])['coco/bbox_mAP'] == 1
    assert evaluate_predictions(cfg, [[8, 8, 40, 48]], [0])['coco/bbox_mAP'] == 0


def test_tta_samples_have_ground_truth(tmp_path, data_directory):
    cfg = adapt_builtin(tmp_path, 'rtmdet_tiny_8xb32-300e_coco', '--data', data_directory)
    samples = build_dataset(cfg, 'test', pipeline=cfg.tta_pipeline)[0]['data_samples']
    assert [[item['bbox_label'] for item in sample.instances] for sample in samples] == [[1, 0]] * 6


@pytest.mark.parametrize(
    ('name', 'wrapper_type', 'length'),
    [
        ('yolox_nano_8xb8-300e_coco', 'MultiImageMixDataset', 4),
        ('ssd300_coco', 'RepeatDataset', 5 * 4),
        ('faster-rcnn_r50_fpn_1x_voc0712', 'RepeatDataset', 3 * 4),  # around a ConcatDataset
        ('yolox_x_8xb4-80e_crowdhuman-mot17halftrain_test-mot17halfval', 'MultiImageMixDataset', 4),
    ],
)
def test_training_set_keeps_wrappers(tmp_path, data_directory, name, wrapper_type, length):
    cfg = adapt_builtin(tmp_path, name, '--data', data_directory)
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    assert (type(dataset).__name__, len(dataset)) == (wrapper_type, length)
    assert dataset.metainfo['classes'] == ('cat', 'dog')
    assert dataset[0]['inputs'].shape[0] == 3


def test_zero_shot_config_gets_class_names_as_prompt(tmp_path, capsys, data_directory):
    name = 'glip_atss_swin-t_a_fpn_dyhead_pretrain_obj365'
    cfg = adapt_builtin(tmp_path, name, '--data', data_directory)
    assert 'can only be tested' in capsys.readouterr().err
    assert build_dataset(cfg, 'test')[0]['data_samples'].text == ('cat', 'dog')


def test_class_names_stay_text(tmp_path):
    classes = ("it's", 'a"b\\c', '{{ fileDirname }}', '{{$HOME:x}}', 'two\nlines', '猫', '007', 7)
    classes += tuple(f'class number {index}' for index in range(20))
    cfg = adapt_builtin(tmp_path, RETINANET, '--data', write_dataset(tmp_path / 'data', classes))
    assert build_dataset(cfg, 'val').metainfo['classes'] == tuple(map(str, classes))
    assert cfg.model.bbox_head.num_classes == 28
    lines = (tmp_path / 'adapted.py').read_text(encoding='utf-8').splitlines()
    assert max(len(line) for line in lines if 'class number' in line) <= 100


def test_cascade_sets_nested_class_counts_with_loss(tmp_path):
    directory = write_dataset(tmp_path / 'data', with_masks=True)
    name = 'cascade-mask-rcnn_r101_fpn_seesaw-loss_random-ms-2x_lvis-v1'
    cfg = adapt_builtin(tmp_path, name, '--data', directory, '--loss', 'ciou')
    roi_head = cfg.model.roi_head
    assert len(roi_head.bbox_head) == 3 and roi_head.mask_head.num_classes == 2
    for head in roi_head.bbox_head:
        assert (head.num_classes, head.loss_cls.num_classes) == (2, 2)
        assert (head.loss_cls.type, head.loss_bbox.type) == ('SeesawLoss', 'mmdet_diou.CIoULoss')
    assert cfg.val_evaluator == dict(type='CocoMetric', metric=['bbox', 'segm'])


def test_class_weight_is_resized(tmp_path):
    directory = write_dataset(tmp_path / 'data', with_masks=True)
    model = adapt_builtin(tmp_path, 'mask2former_r50_8xb2-lsj-50e_coco', '--data', directory).model
    assert model.panoptic_head.loss_cls.class_weight == [1.0, 1.0, 0.1]
    assert model.panoptic_fusion_head.num_things_classes == 2


def test_default_class_count_is_overridden(tmp_path, data_directory):
    source = "model = dict(roi_head=dict(bbox_head=dict(_delete_=True, type='Shared2FCBBoxHead')))"
    cfg = adapt_builtin(
        tmp_path, 'faster-rcnn_r50_fpn_1x_coco', '--data', data_directory, source=source
    )
    assert cfg.model.roi_head.bbox_head.num_classes == 2
    assert 'num_classes' not in cfg.model.rpn_head


def test_box_supervised_masks_are_not_evaluated_without_masks(tmp_path, data_directory):
    cfg = adapt_builtin(tmp_path, 'boxinst_r50_fpn_ms-90k_coco', '--data', data_directory)
    assert evaluate_predictions(cfg, [[8, 8, 40, 48]] * 2, [0, 1])['coco/bbox_mAP'] == 1


@pytest.mark.parametrize(
    ('name', 'object_count', 'expected'),
    [
        (RETINANET, 66, dict(max_per_img=100, nms_pre=1000)),
        (RETINANET, 67, dict(max_per_img=200, nms_pre=1000)),
        (RETINANET, 700, dict(max_per_img=1100, nms_pre=1100)),
        ('centernet_r18_8xb16-crop512-140e_coco', 150, dict(max_per_img=300, topk=300)),
        ('deformable-detr_r50_16xb2-50e_coco', 250, dict(max_per_img=300)),  # its 300 queries
    ],
)
def test_detection_limits_follow_most_crowded_image(tmp_path, name, object_count, expected):
    directory = write_dataset(tmp_path / 'data', object_count=object_count)
    test_cfg = adapt_builtin(tmp_path, name, '--data', directory).model.test_cfg
    assert {key: test_cfg[key] for key in expected} == expected


def test_metric_counts_all_detections_of_crowded_image(tmp_path, capsys):
    directory = write_dataset(tmp_path / 'data', ('cat',), object_count=120)
    cfg = adapt_builtin(tmp_path, 'rtmdet_tiny_8xb32-300e_coco', '--data', directory)
    assert "CocoMetric's mAP counts 100 detections" in capsys.readouterr().err
    assert evaluate_predictions(cfg, [[8, 8, 40, 48]] * 120, [0] * 120)['coco/bbox_mAP_50'] == 1


def test_too_few_queries_are_reported(tmp_path, capsys):
    directory = write_dataset(tmp_path / 'data', object_count=101)
    cfg = adapt_builtin(tmp_path, 'detr_r18_8xb2-500e_coco', '--data', directory)
    assert cfg.model.test_cfg.max_per_img == 100
    assert 'at most model.num_queries=100' in capsys.readouterr().err


@pytest.mark.parametrize(
    ('ann_file', 'image_directory'),
    [('annotations/instances_default.json', 'images/default'), ('result.json', '')],
)
def test_split_is_stored_and_survives_new_images(tmp_path, capsys, ann_file, image_directory):
    directory = tmp_path / 'data'
    names = [f'{index}.png' for index in range(30)]
    write_coco_file(directory / ann_file, directory / image_directory, names[:10], ['cat'])
    cfg = adapt_builtin(tmp_path, RETINANET, '--data', directory, '--split-seed', 5)
    messages = capsys.readouterr().err
    assert 'Training set: 8 images' in messages and 'Validation set: 2 images' in messages
    stored = json.loads((tmp_path / 'adapted.split.json').read_text())
    val_ids = set(map(names.index, stored['val']))
    assert stored['seed'] == 5 and len(val_ids) == 2

    write_coco_file(directory / ann_file, directory / image_directory, names, ['cat'])
    assert list_image_ids(cfg, 'val') == list_image_ids(cfg, 'test') == val_ids
    assert list_image_ids(cfg, 'train') == set(range(30)) - val_ids


def test_split_depends_only_on_seed(tmp_path, capsys):
    names = [f'{index}.png' for index in range(30)]
    write_coco_file(tmp_path / 'result.json', tmp_path, names, ['cat'])
    stored_cfg = adapt_builtin(tmp_path, RETINANET, '--data', tmp_path, '--split-seed', 1)

    def list_val_ids(seed):
        capsys.readouterr()
        cli.main(['adapt', str(tmp_path / 'base.py'), f'--data={tmp_path}', f'--split-seed={seed}'])
        return list_image_ids(Config.fromstring(capsys.readouterr().out, '.py'), 'val')

    assert list_image_ids(stored_cfg, 'val') == list_val_ids(1) != list_val_ids(2)


def test_existing_split_file_requires_force(tmp_path, capsys):
    write_coco_file(tmp_path / 'result.json', tmp_path, ['a.png', 'b.png'], ['cat'])
    (tmp_path / 'my.split.json').write_text('edited')
    args = get_builtin_path(RETINANET), '--data', tmp_path, '-o', tmp_path / 'my.py'
    with pytest.raises(SystemExit):
        cli.main(['adapt', *map(str, args)])
    assert 'my.split.json already exists' in capsys.readouterr().err
    assert (tmp_path / 'my.split.json').read_text() == 'edited'


def test_adapted_config_takes_another_dataset(tmp_path, data_directory):
    write_coco_file(tmp_path / 'result.json', tmp_path, ['a.png', 'b.png'], ['bird'])
    adapt_builtin(tmp_path, RETINANET, '--data', tmp_path)
    cfg = load_adapt_output(
        tmp_path / 'adapted.py', '--data', data_directory, output_path=tmp_path / 'second.py'
    )
    assert cfg.model.bbox_head.num_classes == 2
    assert list_image_ids(cfg, 'train') == {0, 1, 2, 3}


@pytest.mark.parametrize('is_unsplit', [False, True])
def test_odgt_data_gets_crowd_metric(tmp_path, is_unsplit):
    write_odgt_file(tmp_path / 'annotation_train.odgt', ['1,a', '2,b', '3,c'])
    if not is_unsplit:
        write_odgt_file(tmp_path / 'annotation_val.odgt', ['4,d'])
    cfg = adapt_builtin(tmp_path, RETINANET, '--data', tmp_path, '--odgt-box', 'full')
    assert cfg.model.bbox_head.num_classes == 1
    assert len(list_image_ids(cfg, 'train') - list_image_ids(cfg, 'val')) == 3 - is_unsplit
    metrics = evaluate_predictions(cfg, [[8, 8, 40, 58]], [0])
    assert metrics['crowd/AP75'] == metrics['coco/bbox_mAP'] == 1


@pytest.mark.parametrize(
    ('name', 'reason', 'expected'),
    [
        ('mask-rcnn_r50_fpn_1x_coco', Reason.INVALID_DATASET, '8 of 8 annotations'),
        ('htc_r50_fpn_1x_coco', Reason.UNSUPPORTED_DETECTOR, 'semantic segmentation'),
        ('panoptic-fpn_r50_fpn_1x_coco', Reason.UNSUPPORTED_DETECTOR, 'panoptic'),
        ('fast-rcnn_r50_fpn_1x_coco', Reason.UNSUPPORTED_DETECTOR, 'proposals'),
        (
            'masktrack-rcnn_mask-rcnn_r50_fpn_8xb1-12e_youtubevis2019',
            Reason.UNSUPPORTED_DETECTOR,
            'videos',
        ),
        ('crowddet-rcnn_r50_fpn_8xb2-30e_crowdhuman', Reason.UNSUPPORTED_DETECTOR, 'one class'),
        ('openimagesv6', Reason.UNSUPPORTED_DETECTOR, 'remote storage'),
        ('lad_r50-paa-r101_fpn_2xb8_coco_1x', Reason.FROZEN_DETECTOR, 'teacher_bbox_head'),
    ],
)
def test_unsupported_detector_is_rejected(capsys, data_directory, name, reason, expected):
    args = get_builtin_path(name), '--data', data_directory
    assert expected in run_rejected_adapt(capsys, reason, *args)


def test_individual_class_weights_are_rejected(tmp_path, capsys, data_directory):
    source = 'model = dict(bbox_head=dict(num_classes=3, loss_cls=dict(class_weight=[1, 2, 3])))'
    path = write_config(tmp_path / 'base.py', source, get_builtin_path(RETINANET))
    message = run_rejected_adapt(
        capsys, Reason.UNSUPPORTED_DETECTOR, path, '--data', data_directory
    )
    assert 'model.bbox_head.loss_cls.class_weight' in message


@pytest.mark.parametrize(
    ('file_name', 'content', 'expected'),
    [
        ('val.json', None, 'or .odgt files'),
        ('val.json', '{', 'val.json is not in COCO format'),
        ('val.json', '{"images": [], "annotations": []}', 'val.json has no objects'),
        ('train_2.png', None, 'train_2.png'),
    ],
)
def test_invalid_data_is_rejected(capsys, data_directory, file_name, content, expected):
    (data_directory / file_name).unlink()
    if content is not None:
        (data_directory / file_name).write_text(content)
    args = get_builtin_path(RETINANET), '--data', data_directory
    assert expected in run_rejected_adapt(capsys, Reason.INVALID_DATASET, *args)


@pytest.mark.parametrize(
    ('args', 'expected'),
    [
        (['--split-seed', 1], 'a single annotation file'),
        (['--odgt-box', 'full'], 'with .odgt files'),
        (['--epochs', 0], 'at least 1, not 0'),
        (['--nms', 'feature', '--retrofit', 'a.pth'], 'does not take --data'),
    ],
)
def test_conflicting_option_is_rejected(capsys, data_directory, args, expected):
    args = get_builtin_path(RETINANET), '--data', data_directory, *args
    assert expected in run_rejected_adapt(capsys, Reason.INVALID_ARGUMENT, *args)
