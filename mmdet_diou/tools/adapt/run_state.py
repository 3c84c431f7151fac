"""The overrides that separate a new config from the run that saved its base config."""

from __future__ import annotations

import sys
from pathlib import Path

from mmengine.config import Config

from mmdet_diou.tools.config.overrides import Overrides


def add_run_state_overrides(overrides: Overrides, output_path: Path | None) -> None:
    """Reset the keys with which training would overwrite or continue the base config's run.

    Args:
        overrides: The overrides to add to. A ``load_from`` that they already set is kept.
        output_path: The file of the new config, after which MMDetection names its work directory.
    """
    cfg = overrides.base_cfg
    base_work_dir = Path(cfg.get('work_dir') or Path('work_dirs', Path(cfg.filename).stem))
    if output_path is not None and output_path.stem == base_work_dir.name:
        comment = "The default work_dir would overwrite the base config's checkpoints."
        overrides.set_value(('work_dir',), f'work_dirs/{output_path.stem}_adapted', comment)
    elif cfg.get('work_dir'):
        comment = "Inheriting work_dir would overwrite the base config's checkpoints."
        overrides.set_value(('work_dir',), None, comment)
    if cfg.get('resume'):
        overrides.set_value(('resume',), False)
    if 'load_from' not in overrides and _may_load_trained_weights(cfg):
        comment = '`--resume` and `mim test` save their checkpoint as load_from.'
        overrides.set_value(('load_from',), None, comment)
        print(
            f'The new config does not inherit load_from={cfg.load_from!r}, which may come from '
            '`--resume` or `mim test`. To fine-tune those weights, set it again.',
            file=sys.stderr,
        )


def _may_load_trained_weights(cfg: Config) -> bool:
    """Check whether ``load_from`` may be a run's result, rather than its initial weights."""
    if not cfg.get('load_from'):
        return False
    if cfg.get('resume'):
        return True
    if not cfg.get('work_dir'):
        return False
    # `mim train` and `mim test` both add `launcher`, and their saved configs are otherwise alike.
    work_directory = Path(cfg.work_dir).resolve()
    return 'launcher' in cfg or Path(cfg.load_from).resolve().is_relative_to(work_directory)
