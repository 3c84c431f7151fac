"""The effects of importing the package. Each test needs a new process."""

from pathlib import Path

from tests.utils.processes import run_python

ROOT = str(Path(__file__).parents[2])


def test_import_keeps_mmdet_results_bit_identical():
    run_python('-m', 'tests.patches.bit_identity_worker', cwd=ROOT)


def test_import_patches_batched_nms_in_all_modules():
    script = """
import mmdet_diou, sys
import mmdet.apis, mmdet.evaluation, mmdet.utils.large_image
functions = [
    module.batched_nms
    for name, module in sys.modules.items()
    if name.split('.')[0] in ('mmcv', 'mmdet') and 'batched_nms' in vars(module)
]
assert len(functions) >= 15
assert len(set(functions)) == 1 and functions[0].__wrapped__ not in functions
"""
    run_python('-c', script)


def test_import_propagates_mmdet_import_error(tmp_path):
    (tmp_path / 'mmdet.py').write_text("raise ImportError('mmcv is too new')")
    script = 'try: import mmdet_diou\nexcept ImportError as error: print(error)'
    assert run_python('-c', script, PYTHONPATH=str(tmp_path)) == 'mmcv is too new\n'
