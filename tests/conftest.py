import os
from importlib import import_module
from pathlib import Path

import pytest
import torch

from mmdet_diou.ops.backends import dispatch

if not torch.cuda.is_available():
    os.environ['TRITON_INTERPRET'] = '1'


@pytest.fixture(autouse=True)
def _set_random_seed():
    torch.manual_seed(0)


@pytest.fixture(params=['numba', 'eager', 'triton'])
def backend(request, monkeypatch):
    """Run a test on each backend, and yield the name of the current one.

    The eager and Triton backends use the GPU if there is one. Without one, Triton is interpreted.
    """
    if request.param == 'triton' and not dispatch.has_triton():
        pytest.skip(f'requires Triton {dispatch.MIN_TRITON_VERSION} or later')
    module_name = {'numba': 'cpu', 'eager': 'eager', 'triton': 'cuda'}[request.param]
    module = import_module(f'{dispatch.__package__}.{module_name}')
    monkeypatch.setattr(dispatch, '_load_backend', lambda device: module)
    on_gpu = request.param != 'numba' and torch.cuda.is_available()
    with torch.device('cuda' if on_gpu else 'cpu'):
        yield request.param


@pytest.fixture(scope='session')
def real_data_directory():
    """Return the directory of the real datasets, or skip the test if it does not exist."""
    data_directory = Path(
        os.environ.get('MMDET_DIOU_DATA', Path(__file__).parents[2] / 'shared/data')
    )
    if not data_directory.is_dir():
        pytest.skip('set MMDET_DIOU_DATA to a directory with bccd, coco100 and voc100')
    return data_directory.resolve()
