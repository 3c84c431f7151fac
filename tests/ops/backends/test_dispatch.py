import shutil
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from mmdet_diou.ops.backends import dispatch
from tests.utils.processes import run_python

requires_triton = pytest.mark.skipif(
    not dispatch.has_triton(), reason=f'requires Triton {dispatch.MIN_TRITON_VERSION} or later'
)
load_backend_uncached = dispatch._load_backend.__wrapped__


def copy_package(directory):
    """Copy the package without its caches. A script run in ``directory`` imports the copy."""
    return shutil.copytree(
        Path(dispatch.__file__).parents[2],
        directory / 'mmdet_diou',
        ignore=shutil.ignore_patterns('__pycache__'),
    )


@requires_triton
@pytest.mark.parametrize('architecture', ['80', '90'])
def test_triton_kernels_compile_for_architecture(architecture):
    stdout = run_python(Path(__file__).parents[2] / 'utils/compile_triton_kernels.py', architecture)
    # The onedl fork prints warnings when it is imported.
    kernel_names = [line for line in stdout.splitlines() if line.endswith('_kernel')]
    assert Counter(kernel_names) == dict(
        loss_kernel=5,
        pairwise_kernel=3,
        rank_kernel=4,
        compare_kernel=4,
        resolve_keep_kernel=4,
        soft_nms_kernel=3,
    )


def test_ops_import_without_openmmlab_and_load_compilers_lazily():
    script = """
import sys
sys.modules.update(mmdet=None, mmcv=None, mmengine=None)
import torch
before = set(sys.modules)
from mmdet_diou import ops
assert not {'numba', 'triton'} & (set(sys.modules) - before)
print(ops.diou_nms(torch.tensor([[0., 0, 9, 9]] * 2), torch.tensor([1., 2])).tolist())
assert 'numba' in sys.modules
"""
    assert run_python('-c', script) == '[1]\n'


def test_load_backend_selects_backend_by_device(monkeypatch):
    assert load_backend_uncached(torch.device('cpu')).__name__.endswith('.cpu')
    assert load_backend_uncached(torch.device('mps')) is dispatch.eager
    monkeypatch.setitem(sys.modules, 'triton', None)
    assert load_backend_uncached(torch.device('cuda')) is dispatch.eager


def test_load_backend_returns_eager_when_kernels_are_disabled(monkeypatch):
    monkeypatch.setenv('MMDET_DIOU_KERNELS', '0')
    assert load_backend_uncached(torch.device('cpu')) is dispatch.eager


@requires_triton
def test_select_backend_falls_back_on_triton_build_error(monkeypatch):
    def raise_build_error(*args, **options):
        raise RuntimeError('Failed to find C compiler')

    assert dispatch._try_load_triton_backend(
        torch.device('cuda' if torch.cuda.is_available() else 'cpu')
    ).__name__.endswith('.cuda')
    monkeypatch.setattr('mmdet_diou.ops.backends.cuda.losses.launch_kernel', raise_build_error)
    with pytest.warns(UserWarning, match='C compiler'):
        assert dispatch._try_load_triton_backend(torch.device('cpu')) is dispatch.eager


def test_cpu_kernels_load_from_disk_cache_in_second_process():
    script = """
import sys
sys.modules.update(mmdet=None)
import torch
from mmdet_diou import ops
from mmdet_diou.ops.backends.cpu import losses, suppression
boxes = torch.tensor([[0., 0, 10, 10], [0, 0, 10, 8]])
print(ops.iou_loss(boxes[0], boxes[1]).item(), *ops.diou_nms(boxes, torch.ones(2)).tolist())
print(len(losses.build_loss_kernel(0).stats.cache_hits))
print(len(suppression._nms_kernel.stats.cache_hits))
"""
    run_python('-c', script)
    assert [*map(float, run_python('-c', script).split())] == pytest.approx([0.2, 0, 1, 1])


def test_cpu_kernels_recompile_after_formula_file_changes(tmp_path):
    package = copy_package(tmp_path)
    script = """
import sys
sys.modules.update(mmdet=None)
import torch
from mmdet_diou import ops
print(ops.iou_loss(torch.tensor([0., 0, 10, 10]), torch.tensor([0., 0, 10, 8])).item())
"""
    cache_directory = tmp_path / 'cache'
    options = dict(cwd=tmp_path, NUMBA_CACHE_DIR=str(cache_directory))
    assert float(run_python('-c', script, **options)) == pytest.approx(0.2)
    assert list(cache_directory.rglob('*loss_kernel*.nbc'))

    # The kernel is defined in another file, which is the only one that Numba itself checks.
    with (package / 'ops/formulas/geometry.py').open('a') as file:
        file.write('\ndef compute_overlap(overlap_type, a, b, ciou_options):\n    return HALF\n')
    assert float(run_python('-c', script, **options)) == 0.5


def test_cpu_kernels_compile_in_concurrent_ranks_and_forked_workers(tmp_path):
    """The cache starts empty. Each worker compiles a kernel after its parent started threads."""
    script = """
import sys
sys.modules.update(mmdet=None)
import torch
from mmdet_diou import ops
from torch.utils.data import DataLoader
torch.ones(500, 500) @ torch.ones(500, 500)
boxes = torch.tensor([[0., 0, 10, 10], [0, 0, 10, 8]])
parent_loss = ops.iou_loss(*boxes).item()
compute_losses = lambda _: (ops.iou_loss(*boxes).item(), ops.giou_loss(*boxes).item())
loader = DataLoader([0], num_workers=1, collate_fn=compute_losses, multiprocessing_context='fork')
print(parent_loss, *next(iter(loader)))
"""
    with ThreadPoolExecutor() as pool:
        ranks = [
            pool.submit(run_python, '-c', script, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)
        ]
    for rank in ranks:
        assert [*map(float, rank.result().split())] == pytest.approx([0.2] * 3)


def test_cpu_kernels_run_without_writable_cache_directory(tmp_path):
    # Replace each cache directory with a file, because permissions do not apply to root.
    package = copy_package(tmp_path)
    (blocking_file := package / 'ops/backends/cpu/__pycache__').touch()
    script = """
import sys
sys.modules.update(mmdet=None)
import torch
from mmdet_diou import ops
print(ops.iou_loss(torch.ones(4), torch.ones(4)).item())
print(ops.backends.cpu.losses.build_loss_kernel(0).stats.cache_path)
"""
    cache_variables = dict.fromkeys(
        ['HOME', 'XDG_CACHE_HOME', 'NUMBA_CACHE_DIR'], str(blocking_file)
    )
    assert run_python('-c', script, cwd=tmp_path, **cache_variables).split() == ['1.0', 'None']
