"""Runs `mmdet-diou adapt` on every built-in MMDetection config, and writes docs/detectors.md."""

from __future__ import annotations

import argparse
import atexit
import gc
import json
import logging
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from mmengine.config import utils as config_utils
from rich.progress import track

from mmdet_diou.tools.adapt.user_data import read_user_data
from mmdet_diou.tools.config.loading import MMDET_CONFIG_DIRECTORY

from .data_checks import write_dataset
from .family import FamilyRecord, examine_family
from .family_data import DataRecord, examine_family_data
from .page import render_page


def main() -> None:
    """Run the sweep. Exit with status 1 if an adapted config fails where its base passes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        '--work-dir',
        type=Path,
        default='work_dirs/adapt_sweep',
        help='directory with FAMILY.json and FAMILY.data.json; delete a file to rerun its checks',
    )
    work_dir = parser.parse_args().work_dir
    work_dir.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    # Each dataset runs the garbage collector, and each `mmdet::` base parses the whole model index.
    gc.freeze()
    atexit.register(gc.unfreeze)
    config_utils.load = cache(config_utils.load)
    write_dataset(work_dir / 'dataset')
    data = read_user_data(work_dir / 'dataset')

    family_directories = [
        path
        for path in sorted(MMDET_CONFIG_DIRECTORY.iterdir())
        if path.is_dir() and path.name not in ('_base_', 'common')
    ]
    records: dict[str, FamilyRecord] = {}
    data_records: dict[str, DataRecord] = {}
    for directory in track(family_directories):
        name = directory.name
        records[name] = _load_or_examine(work_dir / f'{name}.json', examine_family, directory)
        data_records[name] = _load_or_examine(
            work_dir / f'{name}.data.json', examine_family_data, directory, data
        )
    Path('docs/detectors.md').write_text(render_page(records, data_records), encoding='utf-8')
    failures = [
        failure
        for name in records
        for failure in records[name]['failures'] + data_records[name]['failures']
    ]
    sys.exit('\n'.join(failures) or None)


def _load_or_examine(record_path: Path, examine: Callable[..., object], *args: object) -> Any:
    if not record_path.exists():
        record_path.write_text(json.dumps(examine(*args), indent=1))
    return json.loads(record_path.read_text())


if __name__ == '__main__':
    main()
