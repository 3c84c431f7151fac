import os
import signal
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest
import torch
from mmengine.config import Config
from rich.console import Console

from mmdet_diou.tools.checkpoint import read_weights
from mmdet_diou.tools.compare import candidate_cache, fingerprint
from mmdet_diou.tools.compare import command as compare
from mmdet_diou.tools.compare.work_directory import lock_work_directory
from tests.tools.compare_runs import get_greedy_ap, read_results, run_compare

ENTRY_FILE_NAMES = ['evaluator.json', 'index.json', 'rows.float32']
TRANSFORM_SOURCE = """
from mmdet.registry import TRANSFORMS

@TRANSFORMS.register_module(force=True)
class UserTransform:
    def __call__(self, results):
        from user_helper import process

        return process(results)
"""
KILLING_HELPER_SOURCE = """
import os, signal

def process(results):
    if results['img_id'] == 4 and 'KILL_PROCESS' in os.environ:
        os.kill(os.getpid(), signal.SIGKILL)
    return results
"""


@pytest.fixture
def write_user_helper(demo_cfg, tmp_path, monkeypatch):
    """Add a transform to `demo_cfg`. The result sets the source of the module that it imports."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, 'dont_write_bytecode', True)
    (tmp_path / 'user_transform.py').write_text(TRANSFORM_SOURCE)
    (tmp_path / 'user_helper.py').touch()
    demo_cfg.custom_imports.imports.append('user_transform')
    demo_cfg.test_dataloader.dataset.pipeline.insert(1, dict(type='UserTransform'))

    def unload_modules():  # as in a new process
        for name in ('user_transform', 'user_helper'):
            sys.modules.pop(name, None)

    def write_helper(source):
        (tmp_path / 'user_helper.py').write_text(source)
        unload_modules()

    yield write_helper
    unload_modules()


def list_cache_files(work_dir):
    return sorted(path.name for path in work_dir.glob('cache/*/*'))


def test_cache_is_rebuilt_when_weights_config_or_images_change(
    demo_directory, tmp_path, monkeypatch, capsys
):
    write_candidates = Mock(wraps=candidate_cache._write_candidates)
    monkeypatch.setattr(candidate_cache, '_write_candidates', write_candidates)
    monkeypatch.setattr(compare, 'Comparison', Mock(side_effect=InterruptedError))  # skips tuning

    def runs_inference(*cfg_options, checkpoint=None):
        write_candidates.reset_mock()
        options = '--cfg-options', 'test_dataloader.dataset.indices=3', *cfg_options
        with pytest.raises(SystemExit):
            run_compare(demo_directory, tmp_path, *options, checkpoint=checkpoint)
        assert ('Using the cached' in capsys.readouterr().out) != write_candidates.called
        assert list_cache_files(tmp_path) == ['index.json', 'rows.float32']
        return write_candidates.called

    assert runs_inference('model.test_cfg.nms.iou_low=0.2') and not runs_inference()
    assert not runs_inference('model.test_cfg.nms.type=diou_nms', 'model.test_cfg.max_per_img=5')
    assert not runs_inference('test_dataloader.num_workers=1')
    (rows_path,) = tmp_path.glob('cache/*/rows.float32')
    rows_path.write_bytes(rows_path.read_bytes()[:-4])
    assert runs_inference() and not runs_inference()
    os.utime(demo_directory / 'scenes/val/00001.png', (0, 0))
    assert runs_inference()
    assert runs_inference('test_dataloader.sampler.shuffle=True') and runs_inference()
    assert runs_inference('model.test_cfg.score_thr=0.2') and runs_inference()

    weights = read_weights(str(demo_directory / 'iter_80.pth'))
    weights['bbox_head.retina_cls.bias'] += 0.01
    torch.save(weights, tmp_path / 'other.pth')
    assert runs_inference(checkpoint=tmp_path / 'other.pth')


@pytest.mark.parametrize('num_workers', [0, 1])
def test_cache_is_rebuilt_when_user_module_changes(
    demo_cfg, demo_directory, compare_config, write_user_helper, tmp_path, capsys, num_workers
):
    if num_workers:
        demo_cfg.test_dataloader.update(num_workers=num_workers, multiprocessing_context='fork')
    expected = get_greedy_ap(read_results(demo_directory))
    write_user_helper('def process(results): return dict(results, img=results["img"][::-1].copy())')
    assert get_greedy_ap(compare_config(demo_cfg))['AP50'] < expected['AP50'] / 2
    write_user_helper('def process(results): return results')
    assert get_greedy_ap(compare_config(demo_cfg)) == expected
    assert f'outdated: {tmp_path / "user_helper.py"} changed' in capsys.readouterr().out

    write_user_helper('def process(results): return results')  # only the modification time differs
    compare_config(demo_cfg)
    assert 'Using the cached candidates' in capsys.readouterr().out
    (tmp_path / 'user_transform.py').write_text(TRANSFORM_SOURCE + '# changed')
    compare_config(demo_cfg)
    assert 'user_transform.py changed' in capsys.readouterr().out


@pytest.mark.parametrize('name', ['mmdet_diou.postprocess.nms', 'mmdet.datasets.coco'])
def test_source_snapshot_covers_installed_and_editable_packages(name, tmp_path, monkeypatch):
    snapshot = fingerprint.snapshot_sources()
    assert fingerprint.find_changed_source(snapshot) is None
    (tmp_path / 'edited.py').write_text('')
    monkeypatch.setattr(sys.modules[name], '__file__', str(tmp_path / 'edited.py'))
    assert fingerprint.find_changed_source(snapshot) == str(tmp_path / 'edited.py')


def test_describe_config_code_covers_class_defined_in_config():
    descriptions = [
        fingerprint.describe_config_code(Config(cfg_text=f'class Shift:\n    dx = {dx}'))
        for dx in (1, 2)
    ]
    assert descriptions[0] != descriptions[1]


@pytest.mark.skipif(sys.platform == 'win32', reason='requires SIGKILL')
def test_compare_deletes_files_of_killed_run_and_keeps_user_files(
    demo_cfg, demo_checkpoint, compare_config, write_user_helper, tmp_path
):
    work_dir = tmp_path / 'compare'
    write_user_helper(KILLING_HELPER_SOURCE)
    demo_cfg.test_dataloader.update(batch_size=2, dataset=dict(indices=6))
    demo_cfg.dump(tmp_path / 'killed.py')
    code = 'from mmdet_diou.tools.cli import main; main()'
    args = 'compare', tmp_path / 'killed.py', demo_checkpoint, '--work-dir', work_dir
    env = dict(os.environ, KILL_PROCESS='1', PYTHONPATH=os.pathsep.join(sys.path))
    process = subprocess.run([sys.executable, '-c', code, *args], env=env, capture_output=True)
    assert process.returncode == -signal.SIGKILL, process.stderr
    assert list_cache_files(work_dir) == ['rows.float32']

    outdated_files = [
        '.report.html.123.tmp',
        'cache/tmpab_12345/rows.float32',
        f'cache/{"a" * 24}/index.json',
        f'cache/{"a" * 24}/evaluator.tmp/results.bbox.json',
        f'cache/{"b" * 24}/.index.json.123.tmp',
    ]
    user_files = [
        '.report.html.backup.tmp',
        'cache/notes.txt',
        'cache/mine/index.json',
        'cache/tmp12345678/index.json',
        f'cache/{"c" * 24}/notes.txt',
    ]
    for name in outdated_files + user_files:
        (work_dir / name).parent.mkdir(exist_ok=True)
        (work_dir / name).touch()
    (work_dir / 'cache' / ('d' * 24)).symlink_to(work_dir / 'cache/mine')
    demo_cfg.test_dataloader.dataset.indices = 3
    compare_config(demo_cfg)
    assert not any((work_dir / name).exists() for name in outdated_files)
    (work_dir / 'cache' / ('d' * 24)).unlink()
    for name in user_files:
        (work_dir / name).unlink()
    assert list_cache_files(work_dir) == ENTRY_FILE_NAMES
    assert len(list(work_dir.glob('cache/[0-9a-f]*'))) == 2  # with the user's directory


def test_failed_run_keeps_previous_cache(demo_cfg, compare_config, tmp_path, capsys):
    demo_cfg.test_dataloader.dataset.indices = 2
    compare_config(demo_cfg)
    (entry,) = tmp_path.glob('compare/cache/[!.]*')
    demo_cfg.model.test_cfg.score_thr = 1.0
    with pytest.raises(SystemExit):
        compare_config(demo_cfg)
    assert list(tmp_path.glob('compare/cache/[!.]*')) == [entry]
    assert list_cache_files(tmp_path / 'compare') == ENTRY_FILE_NAMES


def test_second_run_waits_for_lock_before_it_deletes_anything(tmp_path):
    rows_path = tmp_path / 'cache' / ('a' * 24) / 'rows.float32'
    is_waiting = threading.Event()

    def run_second():
        with lock_work_directory(tmp_path, Mock(print=lambda *args, **kwargs: is_waiting.set())):
            pass

    thread = threading.Thread(target=run_second)
    with lock_work_directory(tmp_path, Console()):
        rows_path.parent.mkdir()
        rows_path.touch()
        thread.start()
        assert is_waiting.wait(timeout=10) and rows_path.exists()
    thread.join(timeout=10)
    assert not rows_path.parent.exists()
