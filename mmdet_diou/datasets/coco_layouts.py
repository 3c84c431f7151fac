"""Finds the annotation files and images in a directory of COCO-format data."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from mmdet_diou.utils.coco import CocoAnnotation, get_category_names, read_coco_file


class _Split(NamedTuple):
    ann_file: str
    image_directory: str


# The training and the validation split. Where both are one file, the dataset splits it.
_LAYOUTS = [
    (_Split('train.json', ''), _Split('val.json', '')),
    (_Split('annotations/train.json', 'images'), _Split('annotations/val.json', 'images')),
    (
        _Split('annotations/instances_train2017.json', 'train2017'),
        _Split('annotations/instances_val2017.json', 'val2017'),
    ),
    (
        _Split('train/_annotations.coco.json', 'train'),
        _Split('valid/_annotations.coco.json', 'valid'),
    ),
    (_Split('annotations/instances_default.json', 'images'),) * 2,
    (_Split('result.json', ''),) * 2,
]


def describe_folder(root: str | Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Make the dataset configs for a directory of COCO-format data.

    Args:
        root: The directory. It has ``train.json`` and ``val.json``, directly or in
            ``annotations/``, the layout of COCO 2017 or of a Roboflow export, or one unsplit export
            of CVAT or Label Studio.

    Returns:
        The configs of the training and the validation set, without pipelines. Both have the classes
        of the training file.

    Raises:
        FileNotFoundError: If the directory has none of the layouts.
        ValueError: If the training file is not in COCO format.
    """
    root = Path(root).expanduser()
    train, val = _find_layout(root)
    content = read_coco_file(root / train.ann_file, CocoAnnotation)
    names = get_category_names(content, root / train.ann_file).values()
    classes = tuple(dict.fromkeys(map(str, names)))

    def describe_split(name: str, split: _Split) -> dict[str, Any]:
        image_directory = split.image_directory
        # Recent versions of CVAT put the images in a subdirectory that `file_name` omits.
        first_file_name = next((image.file_name for image in content.images), None) or ''
        if train == val and (root / image_directory / 'default' / first_file_name).is_file():
            image_directory = Path(image_directory, 'default').as_posix()
        return dict(
            type='mmdet_diou.CocoFolderDataset',
            data_root=str(root),
            ann_file=split.ann_file,
            data_prefix=dict(img=image_directory),
            metainfo=dict(classes=classes),
            **(dict(split=name) if train == val else {}),
        )

    return describe_split('train', train), describe_split('val', val)


def _find_layout(root: Path) -> tuple[_Split, ...]:
    for layout in _LAYOUTS:
        if all((root / split.ann_file).is_file() for split in layout):
            return layout
    expected = '; '.join(
        ' and '.join(dict.fromkeys(split.ann_file for split in layout)) for layout in _LAYOUTS
    )
    raise FileNotFoundError(f'{root} is not a COCO-format directory; it needs one of: {expected}')
