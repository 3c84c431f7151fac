"""The fixtures of the tests of `compare` and the other commands."""

import errno
import json
import os
from itertools import count
from pathlib import Path

import pytest
from mmengine.config import Config

from mmdet_diou.tools import cli
from mmdet_diou.tools.compare import command as compare
from mmdet_diou.tools.compare import report
from mmdet_diou.tools.demo import command as demo
from tests.tools.compare_runs import read_results, write_json


@pytest.fixture(scope='session')
def demo_directory(tmp_path_factory):
    """The work directory of a short demo, which ends with a comparison."""
    work_dir = tmp_path_factory.mktemp('demo')
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, 'NUM_SCENES_BY_SPLIT', dict(train=200, val=15))
        patch.setenv('DATA_ROOT', 'unrelated')
        options = ['train_cfg.max_iters=80', 'train_dataloader.batch_size=4']
        # Serializing runs the garbage collector, which takes longer than a small comparison.
        options.append('test_dataloader.dataset.serialize_data=False')
        cli.main(['demo', '--work-dir', str(work_dir), '--cfg-options', *options])
        assert os.environ['DATA_ROOT'] == 'unrelated'
    return work_dir


@pytest.fixture
def demo_checkpoint(demo_directory):
    return demo_directory / 'iter_80.pth'


@pytest.fixture
def demo_cfg(demo_directory, tmp_path):
    """The demo's config, with greedy NMS."""
    cfg = Config.fromfile(demo_directory / 'demo.py')
    cfg.model.test_cfg.nms = dict(type='greedy_nms', iou_threshold=0.5)
    cfg.work_dir = str(tmp_path / 'test_loop')
    return cfg


@pytest.fixture
def annotations(demo_directory):
    """The content of the demo's test annotation file."""
    return json.loads((demo_directory / 'scenes/val.json').read_text())


@pytest.fixture
def disable_report(monkeypatch):
    """Write `results.json` only, since the charts take most of the time."""
    monkeypatch.setattr(
        report,
        'write_report',
        lambda _, results, work_dir: write_json(work_dir / 'results.json', results),
    )


@pytest.fixture
def disable_tuning(monkeypatch):
    """Try one alternative setting of each method."""
    build_methods = compare.build_standard_methods
    monkeypatch.setattr(
        compare,
        'build_standard_methods',
        lambda *args: [
            method._replace(alternative_settings=method.alternative_settings[:1])
            for method in build_methods(*args)
            if method.name in ('Greedy NMS', 'FeatureNMS', "The config's NMS")
        ],
    )


@pytest.fixture
def compare_config(demo_checkpoint, tmp_path, disable_report, disable_tuning):
    """A function that runs `compare` on a `Config` in `tmp_path/compare`, and returns the JSON."""
    config_numbers = count()

    def run(cfg, checkpoint=demo_checkpoint):
        path = tmp_path / f'config_{next(config_numbers)}.py'
        # `Config.dump` would take longer than the command, to format the file.
        path.write_text(''.join(f'{key} = {value!r}\n' for key, value in cfg.to_dict().items()))
        cli.main(['compare', str(path), str(checkpoint), '--work-dir', str(tmp_path / 'compare')])
        return read_results(tmp_path / 'compare')

    return run


@pytest.fixture
def fill_disk_at(monkeypatch):
    """A function after which a write stops halfway, if the file's name contains its argument."""
    open_path = Path.open

    def fill_disk(file_name):
        def open_on_full_disk(path, mode='r', *args, **kwargs):
            file = open_path(path, mode, *args, **kwargs)
            if 'r' not in mode and file_name in path.name:
                write = file.write

                def write_half(content):
                    write(content[: len(content) // 2])
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

                file.write = write_half
            return file

        monkeypatch.setattr(Path, 'open', open_on_full_disk)

    return fill_disk
