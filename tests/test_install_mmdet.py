"""The choice between a cached mmcv wheel and a new build. Nothing is compiled or installed."""

import os
from zipfile import ZipFile

import pytest
import torch
from torch.utils import cpp_extension

from scripts import install_mmdet


@pytest.fixture
def run_installer(tmp_path, monkeypatch):
    """Return a function that runs the script on a simulated machine with a persistent cache."""
    (tmp_path / 'bin').mkdir()
    (tmp_path / 'bin/nvcc').touch()

    def run(capability=None, has_nvcc=True, **environment):
        """Return the targets of the builds, and the wheel that replaced the installed mmcv."""
        build_targets = []
        reinstalled_wheels = []

        def build_wheel(wheel_directory):
            sees_gpu = capability is not None and os.environ.get('CUDA_VISIBLE_DEVICES') != ''
            is_cuda = sees_gpu or os.environ.get('FORCE_CUDA') == '1'
            build_targets.append('cuda' if is_cuda else 'cpu')
            wheel_directory.mkdir(parents=True, exist_ok=True)
            with ZipFile(wheel_directory / 'mmcv-2.1.0-any.whl', 'w') as wheel:
                wheel.writestr('mmcv/_ext.so', '.nv_fatbin' if is_cuda else '.text')

        def record_pip(*args):
            if '--force-reinstall' in args:
                reinstalled_wheels.append(args[-1])

        with monkeypatch.context() as context:
            context.setattr(os, 'environ', dict(XDG_CACHE_HOME=str(tmp_path), **environment))
            context.setattr(torch.cuda, 'is_available', lambda: capability is not None)
            context.setattr(torch.cuda, 'device_count', lambda: int(capability is not None))
            context.setattr(torch.cuda, 'get_device_capability', lambda index: capability)
            context.setattr(cpp_extension, 'CUDA_HOME', str(tmp_path) if has_nvcc else None)
            context.setattr(install_mmdet, 'build_mmcv_wheel', build_wheel)
            context.setattr(install_mmdet, 'run_pip', record_pip)
            context.setattr(install_mmdet, 'patch_file', lambda *args: None)
            install_mmdet.main()
        return build_targets, next(iter(reinstalled_wheels), None)

    return run


@pytest.mark.parametrize(
    'gpu_machine', [dict(capability=(9, 0)), dict(FORCE_CUDA='1', TORCH_CUDA_ARCH_LIST='8.0;9.0')]
)
def test_installer_replaces_cpu_build_once_when_cuda_build_is_possible(run_installer, gpu_machine):
    assert run_installer() == (['cpu'], None)
    assert run_installer() == ([], None)
    build_targets, wheel_path = run_installer(**gpu_machine)
    assert build_targets == ['cuda'] and install_mmdet.has_gpu_kernels(wheel_path)
    assert run_installer(**gpu_machine) == ([], wheel_path)


def test_installer_keeps_cuda_build_without_gpu(run_installer):
    run_installer(capability=(9, 0))
    assert run_installer() == ([], None)


def test_installer_compiles_again_for_another_gpu_architecture(run_installer):
    run_installer(capability=(9, 0))
    assert run_installer(capability=(7, 5))[0] == ['cuda']
    assert run_installer(capability=(9, 0))[0] == []


def test_installer_builds_for_cpu_once_with_warning_without_nvcc(run_installer, capsys):
    assert run_installer(capability=(9, 0), has_nvcc=False) == (['cpu'], None)
    assert run_installer(capability=(9, 0), has_nvcc=False) == ([], None)
    assert 'nvcc was not found' in capsys.readouterr().err


def test_installer_reuses_untagged_cuda_wheel(run_installer):
    _, wheel_path = run_installer(capability=(9, 0))
    untagged_path = wheel_path.rename(wheel_path.parents[1] / wheel_path.name)
    assert run_installer(capability=(9, 0)) == ([], untagged_path)
