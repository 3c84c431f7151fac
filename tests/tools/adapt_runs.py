"""Runs ``mmdet-diou adapt`` on configs that a test writes."""

import pytest
from mmengine.config import Config

from mmdet_diou.tools import cli
from tests.utils import models

RETINANET = f'mmdet::{models.RETINANET}'


def write_config(path, source='', base=RETINANET):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'_base_ = {str(base)!r}\n{source}\n')
    return path


def load_adapt_output(base_path, *args, output_path=None):
    """Run the command, and load the config that it writes, by default next to ``base_path``."""
    output_path = output_path or base_path.with_name('adapted.py')
    cli.main(['adapt', *map(str, [base_path, *args, '-o', output_path])])
    return Config.fromfile(output_path)


def run_rejected_adapt(capsys, reason, *args):
    """Check that the command reports a one-line ``UsageError`` with ``reason``, and return it."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exc_info:
        cli.main(['adapt', *map(str, args)])
    stderr = capsys.readouterr().err
    assert exc_info.value.code == 2 and stderr.count('\n') == 1
    assert exc_info.value.__context__.reason is reason
    return stderr
