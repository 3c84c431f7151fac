"""The wheel, whose packages setup.cfg lists by hand."""

import json
import os
import re
import runpy
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from mmengine.config import Config

from mmdet_diou.tools import cli
from tests.utils.processes import run_python

ROOT = Path(__file__).parents[2]


def list_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob('*') if path.is_file())
    return {path.as_posix() for path in paths if '__pycache__' not in path.parts}


@pytest.fixture(scope='module')
def site_directory(tmp_path_factory):
    """Build the wheel from a copy of the sources, and install it into an empty directory."""
    source = tmp_path_factory.mktemp('source')
    for name in ('mmdet_diou', 'configs'):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns('__pycache__'))
    for name in ('LICENSE', 'README.md', 'pyproject.toml', 'setup.cfg'):
        shutil.copy(ROOT / name, source)
    offline = '--no-deps', '--no-index', '--no-cache-dir', '--disable-pip-version-check'
    run_python('-m', 'pip', 'wheel', *offline, '--no-build-isolation', '-w', source, source)
    (wheel,) = source.glob('mmdet_diou-*-py3-none-any.whl')
    site = tmp_path_factory.mktemp('site')
    run_python('-m', 'pip', 'install', *offline, '--no-compile', '--target', site, wheel)
    return site


def test_wheel_has_every_source_file_and_config(site_directory):
    configs = {f'configs/{name}' for name in list_files(ROOT / 'configs')}
    assert list_files(site_directory / 'mmdet_diou') == list_files(ROOT / 'mmdet_diou') | configs


def test_every_module_imports_from_wheel(site_directory):
    script = """
import importlib.util, pkgutil
import mmdet_diou
from mmdet_diou.ops.backends.dispatch import has_triton

def import_package(package):
    print(package.__file__)
    for _, name, is_package in pkgutil.iter_modules(package.__path__, f'{package.__name__}.'):
        if name.endswith('.mmdeploy') and not importlib.util.find_spec('mmdeploy'):
            continue
        if has_triton() or not name.endswith('.cuda'):
            module = importlib.import_module(name)
            import_package(module) if is_package else print(module.__file__)

import_package(mmdet_diou)
print(mmdet_diou.config_path('small/demo.py'))
"""
    lines = run_python('-c', script, cwd=site_directory).splitlines()
    paths = [line for line in lines if line.startswith(str(site_directory))]
    imported = {Path(path).relative_to(site_directory / 'mmdet_diou').as_posix() for path in paths}
    sources = {name for name in list_files(ROOT / 'mmdet_diou') if name.endswith('.py')}
    sources = {name for name in sources if '/cuda/' not in name and not name.startswith('.mim/')}
    assert imported >= sources - {'deploy/mmdeploy.py'}
    assert 'configs/small/demo.py' in imported


@pytest.fixture
def run_mim(site_directory, tmp_path):
    """Return a function that runs `mim` in an empty directory, with the wheel first on the path."""
    if find_spec('mim') is None:
        pytest.skip('requires openmim')
    python_path = os.pathsep.join(filter(None, [str(site_directory), os.environ.get('PYTHONPATH')]))
    environment = dict(PYTHONPATH=python_path, PYTHONDONTWRITEBYTECODE='1', HOME=str(tmp_path))
    return lambda *args: run_python('-m', 'mim', *args, cwd=tmp_path, **environment)


def test_mim_list_shows_package(run_mim):
    assert re.search(r'(?m)^mmdet[-_]diou +\d+\.\d+', run_mim('list'))


def test_mim_search_lists_every_config(run_mim, tmp_path):
    assert 'config id: retinanet_r50_fpn_ciou_1x_coco' in run_mim('search', 'mmdet-diou')
    run_mim('search', 'mmdet-diou', '--json', 'models.json')
    columns = json.loads((tmp_path / 'models.json').read_text())
    expected = {
        path.stem: path.relative_to(ROOT).as_posix() for path in ROOT.glob('configs/*/*.py')
    }
    assert columns['config'] == expected
    assert all(columns['weight'].values()), '`mim download` fails for a model without Weights'


def test_mim_download_writes_standalone_config(run_mim, tmp_path):
    name = 'retinanet_r50_fpn_ciou_diou-nms_1x_coco'
    run_mim('download', 'mmdet-diou', '--config', name, '--dest', 'downloads')
    assert list_files(tmp_path / 'downloads') == {f'{name}.py'}
    path = tmp_path / f'downloads/{name}.py'
    assert '_base_ =' not in path.read_text()
    expected = Config.fromfile(ROOT / f'configs/diou/{name}.py')
    assert Config.fromfile(path).to_dict() == expected.to_dict()


def test_mim_run_passes_arguments_to_command(run_mim, site_directory, tmp_path):
    config = 'mmdet::atss/atss_r50_fpn_1x_coco.py'
    output = run_mim('run', 'mmdet-diou', 'adapt', config, '--loss', 'ciou', '--output', 'atss.py')
    assert str(site_directory / 'mmdet_diou/.mim/tools/adapt.py') in output
    cfg = Config.fromfile(tmp_path / 'atss.py')
    assert cfg.model.bbox_head.loss_bbox.type == 'mmdet_diou.CIoULoss'


def test_each_command_has_script_for_mim_run(site_directory, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        cli.main(['--help'])
    names = re.search(r'{(.*?)}', capsys.readouterr().out)[1].split(',')
    monkeypatch.setattr('sys.argv', ['script.py', '--help'])
    for name in names:
        with pytest.raises(SystemExit):
            runpy.run_path(
                str(site_directory / f'mmdet_diou/.mim/tools/{name}.py'), None, '__main__'
            )
        assert capsys.readouterr().out.startswith(f'usage: mmdet-diou {name} ')
