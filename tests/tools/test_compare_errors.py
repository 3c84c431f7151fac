import shutil

import pytest

from mmdet_diou.tools import cli
from mmdet_diou.tools.demo import command as demo
from mmdet_diou.tools.errors import Reason
from tests.tools.compare_runs import capture_error, run_compare, write_json

TWO_IMAGES_ARGS = ['--cfg-options', 'test_dataloader.dataset.indices=2']


def list_temporary_files(directory):
    return list(directory.rglob('*.tmp'))


@pytest.mark.parametrize(
    ('option', 'reason', 'message'),
    [
        ('--tuning-images=15', Reason.INVALID_ARGUMENT, 'number of test images, 15'),
        ('--workers=0', Reason.INVALID_ARGUMENT, '--workers 0 must be at least 1'),
        ('--device=gpu', Reason.INVALID_ARGUMENT, '--device gpu is not a PyTorch device'),
        ('--device=cuda:99', Reason.INVALID_ARGUMENT, '--device cuda:99 is unavailable'),
        ('--device=meta', Reason.INVALID_ARGUMENT, '--device meta is unavailable'),
        ('test_dataloader.dataset.indices=1', Reason.INVALID_DATASET, 'too few images, 1'),
        ('model.bbox_head.num_classes=7', Reason.INVALID_CHECKPOINT, 'does not match the model'),
        ('model.bbox_head.stacked_convs=5', Reason.INVALID_CHECKPOINT, 'checkpoint is missing'),
        ('model.bbox_head.stacked_convs=0', Reason.INVALID_CHECKPOINT, 'are not in the model'),
        ('model.test_cfg.score_thr=1.0', Reason.INVALID_CHECKPOINT, 'no box scores above'),
        ('test_dataloader=None', Reason.INVALID_DATASET, 'no test_dataloader'),
        ('model.test_cfg.nms=None', Reason.NO_NMS, 'model.test_cfg has no nms dict'),
        ('model.bbox_head.type=Typo', Reason.UNKNOWN_TYPE, "model.bbox_head.type='Typo'"),
        ('model.mask_head.type=SOLOHead', Reason.UNSUPPORTED_DETECTOR, 'a mask for every box'),
    ],
)
def test_compare_reports_usage_error_on_one_line(
    demo_directory, tmp_path, capsys, option, reason, message
):
    options = [option] if option.startswith('--') else ['--cfg-options', option]
    with pytest.raises(SystemExit) as exc_info:
        run_compare(demo_directory, tmp_path, *options)
    stderr = capsys.readouterr().err
    assert exc_info.value.code == 2 and exc_info.value.__context__.reason is reason
    assert message in stderr and stderr.count('\n') == 1


@pytest.mark.parametrize('content', ['{"images": [', '{}', None])
@pytest.mark.parametrize('reader', ['CocoDataset', 'mmdet_diou.CocoFolderDataset', 'CocoMetric'])
def test_compare_names_invalid_annotation_file(
    demo_cfg, compare_config, tmp_path, capsys, reader, content
):
    ann_file = tmp_path / 'invalid.json'
    if content is not None:
        ann_file.write_text(content)
    node = demo_cfg.test_evaluator if reader == 'CocoMetric' else demo_cfg.test_dataloader.dataset
    node.update(type=reader, ann_file=str(ann_file))
    assert str(ann_file) in capture_error(capsys, compare_config, demo_cfg)


@pytest.mark.parametrize(('content', 'num_workers'), [(b'', 0), (b'text', 1), (None, 0)])
def test_compare_names_invalid_image_file(
    demo_cfg, compare_config, annotations, tmp_path, capsys, content, num_workers
):
    image_path = tmp_path / 'invalid.png'
    if content is not None:
        image_path.write_bytes(content)
    annotations['images'][1]['file_name'] = str(image_path)
    ann_file = write_json(tmp_path / 'val.json', annotations)
    demo_cfg.test_dataloader.dataset.update(type='CocoDataset', ann_file=ann_file)
    if num_workers:
        demo_cfg.test_dataloader.update(num_workers=num_workers, multiprocessing_context='fork')
    message = capture_error(capsys, compare_config, demo_cfg)
    assert str(image_path) in message and 'Traceback' not in message


@pytest.mark.parametrize('file_name', ['rows.float32', 'index.json', 'evaluator.json'])
def test_compare_reports_full_disk_in_cache(
    demo_directory, fill_disk_at, disable_tuning, tmp_path, capsys, file_name
):
    fill_disk_at(file_name)
    message = capture_error(capsys, run_compare, demo_directory, tmp_path, *TWO_IMAGES_ARGS)
    assert 'No space left on device' in message and file_name in message
    assert not list_temporary_files(tmp_path)
    assert bool(list(tmp_path.glob('cache/[!.]*'))) == (file_name == 'evaluator.json')


@pytest.mark.parametrize('file_name', ['comparison.png', 'report.html', 'results.json'])
def test_compare_keeps_previous_file_on_full_disk(
    demo_directory, fill_disk_at, disable_tuning, tmp_path, capsys, file_name
):
    shutil.copy(demo_directory / file_name, tmp_path)
    fill_disk_at(file_name)
    message = capture_error(capsys, run_compare, demo_directory, tmp_path, *TWO_IMAGES_ARGS)
    assert 'No space left on device' in message and str(tmp_path / file_name) in message
    assert (tmp_path / file_name).read_bytes() == (demo_directory / file_name).read_bytes()
    assert not list_temporary_files(tmp_path)


@pytest.mark.parametrize('file_name', ['00001.png', 'train.json', 'demo.py', 'iter_1.pth'])
def test_demo_leaves_no_truncated_file_on_full_disk(
    fill_disk_at, tmp_path, monkeypatch, capsys, file_name
):
    monkeypatch.setattr(demo, 'NUM_SCENES_BY_SPLIT', dict(train=8, val=2))
    fill_disk_at(file_name)
    args = ['demo', '--work-dir', str(tmp_path), '--cfg-options', 'train_cfg.max_iters=1']
    message = capture_error(capsys, cli.main, args)
    assert 'No space left on device' in message and file_name in message
    assert not list(tmp_path.rglob(f'*{file_name}*'))


def test_demo_names_work_dir_that_is_a_file(tmp_path, capsys):
    (tmp_path / 'file').touch()
    args = ['demo', '--work-dir', str(tmp_path / 'file')]
    assert str(tmp_path / 'file') in capture_error(capsys, cli.main, args)


@pytest.mark.parametrize('file_name', ['results.json', 'recommended.py'])
def test_compare_keeps_user_file_with_name_of_output(demo_directory, tmp_path, capsys, file_name):
    (tmp_path / file_name).write_text('[]')
    stderr = capture_error(capsys, run_compare, demo_directory, tmp_path)
    assert f'{file_name} was not written by compare' in stderr
    assert (tmp_path / file_name).read_text() == '[]'


def test_compare_rejects_annotation_that_coco_dataset_drops(
    demo_cfg, annotations, compare_config, tmp_path, capsys
):
    annotation = annotations['annotations'][3]
    annotation['category_id'] = str(annotation['category_id'])
    ann_file = write_json(tmp_path / 'quoted.json', annotations)
    demo_cfg.test_dataloader.dataset.update(type='CocoDataset', ann_file=ann_file)
    demo_cfg.test_evaluator = dict(type='mmdet_diou.CrowdMetric')
    assert 'annotations[3]: category_id' in capture_error(capsys, compare_config, demo_cfg)
