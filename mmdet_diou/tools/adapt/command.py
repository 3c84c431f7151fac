"""Write a config that gives an MMDetection detector your dataset, another box loss or NMS."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from logging import FileHandler
from pathlib import Path
from unittest import mock

from mmdet.models import DeepSORT
from mmengine.config import Config
from mmengine.logging import MMLogger

from mmdet_diou.datasets.odgt import BOX_KEYS
from mmdet_diou.datasets.splits import format_split_file
from mmdet_diou.models import EmbeddingBranch, Retrofit
from mmdet_diou.tools.checkpoint import read_weights
from mmdet_diou.tools.config.base_reference import get_base_reference
from mmdet_diou.tools.config.inspection import ConfigNode, find_detector, find_output_head
from mmdet_diou.tools.config.literals import render_literal
from mmdet_diou.tools.config.loading import (
    MMDET_PREFIX,
    list_custom_imports,
    load_config,
    record_config_files,
)
from mmdet_diou.tools.config.overrides import Overrides
from mmdet_diou.tools.config.verification import verify_source
from mmdet_diou.tools.errors import Reason, UsageError
from mmdet_diou.utils.files import write_atomically

from .data import add_data_overrides
from .dataloaders import get_color_type
from .fine_tuning import add_fine_tuning_overrides, check_initial_weights
from .loss import LOSS_TYPES, add_loss_overrides
from .nms import EMBEDDING_NMS_NAMES, NMS_CFGS, add_nms_overrides
from .retrofit import add_retrofit_overrides
from .run_state import add_run_state_overrides
from .schedule import add_schedule_overrides
from .user_data import UserData, read_user_data


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments and the handler of ``mmdet-diou adapt`` to its parser."""
    parser.add_argument('config', help='a path, or a built-in config such as mmdet::atss/....py')
    parser.add_argument(
        '--data',
        type=Path,
        metavar='DIRECTORY',
        help='train and evaluate on this dataset, in COCO or .odgt format',
    )
    parser.add_argument(
        '--split-seed',
        type=int,
        metavar='SEED',
        help='with --data that has one annotation file: the seed of its split (default: 0)',
    )
    parser.add_argument(
        '--odgt-box',
        choices=BOX_KEYS,
        help='with --data in .odgt format: the box to detect (default: visible)',
    )
    parser.add_argument(
        '--epochs', type=int, metavar='N', help='rescale the training schedule to N epochs'
    )
    parser.add_argument(
        '--load-from',
        metavar='CHECKPOINT',
        help='fine-tune this detector, which may have other classes; a path or URL',
    )
    parser.add_argument('--loss', choices=LOSS_TYPES, help='the box regression loss')
    parser.add_argument(
        '--nms',
        choices=NMS_CFGS,
        help='the NMS that selects the final boxes; soft needs no training, feature adds an '
        'embedding to it, and feature-paper is the rule of the FeatureNMS paper',
    )
    parser.add_argument(
        '--retrofit',
        metavar='CHECKPOINT',
        help='with --nms feature or feature-paper: freeze this detector, and train the embedding',
    )
    parser.add_argument(
        '-o', '--output', type=Path, metavar='FILE', help='the .py file to write (default: stdout)'
    )
    parser.add_argument('--force', action='store_true', help='overwrite FILE if it exists')
    parser.set_defaults(run=_run_command)


def _run_command(args: argparse.Namespace) -> None:
    output_path = None if args.output is None else args.output.expanduser()
    if output_path is not None and output_path.suffix != '.py':
        raise UsageError(Reason.INVALID_ARGUMENT, f'--output {output_path} must be a .py file')
    with _redirect_output_to_stderr():
        with record_config_files() as config_paths:
            cfg = load_config(args.config)
        if output_path is not None and output_path.exists():
            _check_can_overwrite(output_path, cfg, config_paths, args.force)
        data = _read_data_argument(args, cfg)
        split_path = _get_split_path(data, output_path)
        if split_path is not None and split_path.exists() and not args.force:
            raise UsageError(
                Reason.INVALID_ARGUMENT,
                f'the split file {split_path} already exists; add --force to overwrite it',
            )
        source = adapt_config(
            cfg,
            args.loss,
            args.nms,
            args.retrofit,
            output_path,
            data=data,
            epochs=args.epochs,
            load_from=args.load_from,
        )
    if output_path is None:
        print(source, end='')
        return
    try:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        if data is not None and split_path is not None:
            seed = data.val.cfg['split_seed']
            write_atomically(split_path, format_split_file(data.val.dataset.image_names, seed))
            print(f'Wrote {split_path}, the split with seed {seed}', file=sys.stderr)
        write_atomically(output_path, source)
    except OSError as error:
        raise UsageError(Reason.INVALID_OUTPUT, f'cannot write --output: {error}') from error
    print(f'Wrote {output_path}', file=sys.stderr)


def _read_data_argument(args: argparse.Namespace, cfg: Config) -> UserData | None:
    """Read ``--data``, and reject the options that do not apply to its layout."""
    data = None
    if args.data is not None:
        data = read_user_data(
            args.data, args.split_seed or 0, args.odgt_box or 'visible', get_color_type(cfg)
        )
    if args.split_seed is not None and not (data and data.is_unsplit):
        raise UsageError(
            Reason.INVALID_ARGUMENT,
            f'--split-seed {args.split_seed} requires --data with a single annotation file',
        )
    if args.odgt_box is not None and not (data and data.is_odgt):
        raise UsageError(
            Reason.INVALID_ARGUMENT, f'--odgt-box {args.odgt_box} requires --data with .odgt files'
        )
    return data


def _get_split_path(data: UserData | None, output_path: Path | None) -> Path | None:
    """Get the file next to the new config that stores the split of an unsplit dataset."""
    if data is None or output_path is None or not data.is_unsplit:
        return None
    return Path(os.path.abspath(output_path.with_suffix('.split.json')))


@contextmanager
def _redirect_output_to_stderr() -> Iterator[None]:
    """Keep what a config prints, and MMEngine's log, out of the config on stdout."""
    with ExitStack() as stack:
        for handler in MMLogger.get_current_instance().handlers:
            if hasattr(handler, 'stream') and not isinstance(handler, FileHandler):
                stack.enter_context(mock.patch.object(handler, 'stream', sys.stderr))
        stack.enter_context(redirect_stdout(sys.stderr))
        yield


def _check_can_overwrite(
    output_path: Path, cfg: Config, config_paths: Sequence[Path], force: bool
) -> None:
    """Reject an existing output file that the new config needs, and any other without ``force``."""
    module_paths = [
        getattr(sys.modules.get(name), '__file__', None) for name in list_custom_imports(cfg)
    ]
    # A pure-Python config is not among `config_paths`.
    for verb, paths in dict(extends=[cfg.filename, *config_paths], imports=module_paths).items():
        for path in filter(None, paths):
            if os.path.exists(path) and output_path.samefile(path):
                raise UsageError(
                    Reason.INVALID_ARGUMENT,
                    f'--output {output_path} would overwrite {path}, which the new config {verb}; '
                    'choose another file',
                )
    if not force:
        raise UsageError(
            Reason.INVALID_ARGUMENT,
            f'--output {output_path} already exists; add --force to overwrite it',
        )


def adapt_config(
    cfg: Config,
    loss: str | None = None,
    nms: str | None = None,
    checkpoint: str | None = None,
    output_path: Path | None = None,
    *,
    data: UserData | None = None,
    epochs: int | None = None,
    load_from: str | None = None,
) -> str:
    """Render a config that extends ``cfg`` with the given changes, and verify it.

    Args:
        cfg: The base config, loaded from a file.
        loss: ``'iou'``, ``'giou'``, ``'diou'`` or ``'ciou'``. ``None`` keeps the box loss.
        nms: ``'greedy'``, ``'diou'``, ``'soft'``, ``'feature'`` or ``'feature-paper'``. ``None``
            keeps the NMS.
        checkpoint: The path or URL of a trained detector to freeze, so that only the embedding is
            trained. Requires ``loss=None``, and an ``nms`` that has an embedding.
        output_path: The file in which the new config will be saved. If it is ``None``, ``_base_``
            is never a relative path.
        data: The result of ``read_user_data``. ``None`` keeps the dataset. If it is unsplit and
            ``output_path`` is set, the caller has to write the split file.
        epochs: The length of training. ``None`` keeps it.
        load_from: The path or URL of a checkpoint to fine-tune.

    Returns:
        The Python source of the new config.

    Raises:
        UsageError: If the arguments conflict, the detector does not support the change, or the
            new config would not load with the intended values.
    """
    training_options = {'--data': data, '--epochs': epochs, '--load-from': load_from}
    given_options = [name for name, value in training_options.items() if value is not None]
    if loss is None and nms is None and not given_options:
        raise UsageError(
            Reason.INVALID_ARGUMENT,
            'at least one of --loss and --nms is required, or --data, --epochs or --load-from',
        )
    if epochs is not None and epochs < 1:
        raise UsageError(Reason.INVALID_ARGUMENT, f'--epochs must be at least 1, not {epochs}')
    if checkpoint is not None and given_options:
        raise UsageError(
            Reason.INVALID_ARGUMENT,
            f'--retrofit {checkpoint} keeps the data of its detector, and sets the weights and '
            f'the schedule, so it does not take {given_options[0]}',
        )
    if checkpoint is not None and (nms not in EMBEDDING_NMS_NAMES or loss is not None):
        raise UsageError(
            Reason.INVALID_ARGUMENT,
            f'--retrofit {checkpoint} trains only the embedding, '
            'so it requires --nms feature or feature-paper, and no --loss',
        )
    base_path = Path(cfg.filename)
    if cfg._is_lazy_import(str(base_path)):
        raise UsageError(
            Reason.INVALID_ARGUMENT,
            f'`_base_` cannot extend the pure-Python config {base_path}; '
            'convert it with Config.dump first',
        )
    detector = find_detector(cfg)
    overrides = Overrides(cfg)
    if loss is not None and detector.cls is Retrofit:
        raise UsageError(
            Reason.INVALID_ARGUMENT,
            f'--loss {loss} would have no effect: '
            f'{detector.format_type()} trains only the embedding',
        )
    if loss is not None:
        _check_trains_detector(cfg, f'--loss {loss}')
    elif nms in EMBEDDING_NMS_NAMES and not issubclass(
        find_output_head(detector).cls, EmbeddingBranch
    ):
        _check_trains_detector(cfg, f'--nms {nms}')
    if loss is not None:
        add_loss_overrides(overrides, detector, loss)
    if nms is not None:
        add_nms_overrides(overrides, detector, nms)
    if checkpoint is not None:
        add_retrofit_overrides(overrides, detector, checkpoint)
    if data is not None:
        add_data_overrides(overrides, detector, data, _get_split_path(data, output_path))
    if data is not None or epochs is not None:
        add_schedule_overrides(overrides, detector, epochs, data)
    if load_from is not None:
        weights = read_weights(load_from)
        add_fine_tuning_overrides(overrides, detector, load_from)
    add_run_state_overrides(overrides, output_path)

    reference = get_base_reference(base_path, output_path)
    base_line = f'_base_ = {render_literal(reference)}\n'
    source = f'{base_line}{overrides.render_import_line()}\n{overrides.render_source()}'
    is_relative = not reference.startswith(MMDET_PREFIX) and not Path(reference).is_absolute()
    directory = output_path.parent if output_path and is_relative else None
    new_cfg = verify_source(source, overrides, directory)
    if load_from is not None:
        overrides.notes.append(check_initial_weights(new_cfg, weights, load_from))
    for note in overrides.notes:
        print(note, file=sys.stderr)
    return source


def _check_trains_detector(cfg: Config, option: str) -> None:
    """Reject a tracker that only loads its detector, where ``option`` needs training."""
    model = ConfigNode(('model',), cfg['model'])
    if getattr(model.cls, 'loss', None) is DeepSORT.loss:
        condition = ''
    elif model.get_option('freeze_detector'):
        condition = ' with freeze_detector=True'
    else:
        return
    raise UsageError(
        Reason.FROZEN_DETECTOR,
        f'{option} does not apply: {model.format_type()}{condition} never trains its detector; '
        "adapt and train the detector's own config instead",
    )
