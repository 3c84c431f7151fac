"""Divides the images of one annotation file into a training and a validation split."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

import msgspec
from mmengine.logging import print_log

from mmdet_diou.utils.validation import check_choice, validate_integer

_IMAGES_PER_VALIDATION_IMAGE = 5


class _SplitFile(msgspec.Struct):
    val: list[str | int]  # the ID of an `.odgt` line may be a number


class SplitSelector:
    """Selects the images of one split by their names.

    Args:
        split: ``'train'``, ``'val'``, or ``None`` for all images.
        seed: The seed of the hash that assigns a fifth of the images to ``'val'``.
        path: A JSON file whose ``val`` lists the validation images, in place of the hash.

    Raises:
        ValueError: If an argument is out of range, or ``path`` is given without ``split``.
    """

    def __init__(self, split: str | None, seed: int, path: str | None) -> None:
        check_choice('split', split, (None, 'train', 'val'))
        if path is not None and split is None:
            raise ValueError(f"split_file={path!r} requires split='train' or split='val'")
        self.split = split
        self.seed = validate_integer('split_seed', seed, low=0)
        self.path = path

    def select_names(self, image_names: Iterable[str], ann_file: str) -> set[str]:
        """Select the images of the split.

        Args:
            image_names: The name of each image of the annotation file.
            ann_file: The path of that file, for messages.

        Returns:
            The names in the split.

        Raises:
            ValueError: If either split would be empty, or the split file is invalid.
        """
        names = set(image_names)
        if self.split is None:
            return names
        if len(names) < 2:
            raise ValueError(f'{ann_file} has {len(names)} images, but a split needs two')
        if self.path is None:
            val_count = max(len(names) // _IMAGES_PER_VALIDATION_IMAGE, 1)
            val_names = set(sorted(names, key=self._hash_name)[:val_count])
        else:
            val_names = _read_val_names(self.path, names, ann_file)
        selected = val_names if self.split == 'val' else names - val_names
        message = f'{ann_file}: split={self.split!r} has {len(selected)} of {len(names)} images'
        print_log(message, logger='current')
        return selected

    def _hash_name(self, name: str) -> bytes:
        return sha256((f'{self.seed}:{name}' if self.seed else name).encode()).digest()


def format_split_file(val_names: Iterable[str], seed: int) -> str:
    """Format the content of a ``split_file``, with the ``seed`` that selected ``val_names``."""
    return json.dumps(dict(seed=seed, val=sorted(val_names)), indent=1) + '\n'


def _read_val_names(path: str, names: set[str], ann_file: str) -> set[str]:
    try:
        content = msgspec.convert(json.loads(Path(path).read_bytes()), _SplitFile)
    except (msgspec.ValidationError, ValueError) as error:
        raise ValueError(f'split_file {path} is invalid: {error}') from None
    listed_names = set(map(str, content.val))
    val_names = listed_names & names
    if not val_names or val_names == names:
        raise ValueError(
            f'split_file {path} lists {len(val_names)} of the {len(names)} images of {ann_file} '
            'under val, which leaves one split empty'
        )
    if unknown_names := listed_names - names:
        warnings.warn(
            f'split_file {path} lists {len(unknown_names)} images that are not in {ann_file}, '
            f'such as {min(unknown_names)!r}',
            stacklevel=1,
        )
    return val_names
