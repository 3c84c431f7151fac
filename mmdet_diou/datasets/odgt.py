"""CrowdHuman, and any other data in its ``.odgt`` format."""

from __future__ import annotations

import codecs
import os
import warnings
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from mmdet_diou.registry import DATASETS, register_class
from mmdet_diou.utils.coco import FiniteFloat, is_normalized
from mmdet_diou.utils.validation import check_choice

from .ground_truth import GroundTruthDataset
from .image_size import get_color_type, read_image_size
from .splits import SplitSelector

BOX_KEYS = dict(visible='vbox', full='fbox', head='hbox')
_Box = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat] | None


class _Attributes(msgspec.Struct):
    ignore: bool | FiniteFloat | None = 0


class _Person(msgspec.Struct):
    tag: str = 'person'
    vbox: _Box = None
    fbox: _Box = None
    hbox: _Box = None
    extra: _Attributes | None = None
    head_attr: _Attributes | None = None


class _Record(msgspec.Struct):
    ID: str | int
    gtboxes: list[_Person] | None = None


@register_class(DATASETS)
class OdgtDataset(GroundTruthDataset):
    """People in CrowdHuman's format: a file with one JSON object per image and line.

    The image of a line is ``Images/<ID>.jpg``. A box is an ignore region if its ``tag`` is ``mask``
    or its ``extra.ignore`` is set; for heads, also if its ``head_attr.ignore`` is set.

    Args:
        *args: The arguments of ``BaseDetDataset``.
        box: ``'visible'``, as in the FeatureNMS paper, ``'full'`` or ``'head'``.
        ignore_regions: ``True`` follows CrowdHuman's benchmark. ``False`` follows Table I of the
            FeatureNMS paper: ``mask`` boxes are left out, and every person is an ordinary object.
        split: ``'val'`` for a fifth of the file's images, ``'train'`` for the others, or ``None``
            for all. A hash of each ``ID`` decides.
        split_seed: The seed of that hash.
        split_file: A JSON file whose ``val`` lists the ``ID`` of each validation image, in
            place of the hash. All other images are for training.
        **kwargs: The options of ``BaseDetDataset``. ``data_prefix`` sets another image directory.

    Raises:
        ValueError: If ``box`` is unknown, a line is invalid or repeats an ``ID``, or no box is
            usable.
        OSError: If an image cannot be read.
    """

    METAINFO: ClassVar[dict[str, Any]] = dict(classes=('person',), palette=[(220, 20, 60)])

    def __init__(
        self,
        *args: Any,
        box: str = 'visible',
        ignore_regions: bool = True,
        split: str | None = None,
        split_seed: int = 0,
        split_file: str | None = None,
        **kwargs: Any,
    ) -> None:
        check_choice('box', box, tuple(BOX_KEYS))
        check_choice('ignore_regions', ignore_regions, (False, True))
        self._split_selector = SplitSelector(split, split_seed, split_file)
        self.box = box
        self.ignore_regions = ignore_regions
        super().__init__(*args, **{'data_prefix': dict(img='Images'), **kwargs})

    def load_data_list(self) -> list[dict]:
        """Read the annotation file, and the size of each image from its header.

        Returns:
            MMDetection's data info of each image, in the order of the file.
        """
        images: dict[str, dict] = {}
        lines = Path(self.ann_file).read_bytes().splitlines()
        for line_number, line in enumerate(lines, start=1):
            # Concatenated files have a byte order mark on later lines too.
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    image = self._parse_record(
                        msgspec.json.decode(line, type=_Record, strict=False)
                    )
                    if images.setdefault(image['img_id'], image) is not image:
                        raise ValueError(f'an earlier line has the ID {image["img_id"]!r} too')
                except (msgspec.DecodeError, ValueError) as error:
                    raise ValueError(f'{self.ann_file}, line {line_number}: {error}') from None
                except OSError as error:
                    raise type(error)(f'{self.ann_file}, line {line_number}: {error}') from None
        if not images:
            raise ValueError(f'{self.ann_file} lists no images')
        self.image_names = self._split_selector.select_names(images, self.ann_file)
        data_list = [image for name, image in images.items() if name in self.image_names]
        has_boxes = any(data_info['instances'] for data_info in data_list)
        self._drop_empty_boxes(data_list)
        # CrowdHuman's test set has no annotations.
        if (has_boxes or not self.test_mode) and not any(map(_has_box_in_image, data_list)):
            raise ValueError(
                f'{self.ann_file} has no box within its image; each line needs gtboxes with '
                f'{BOX_KEYS[self.box]} as x, y, width, height in pixels'
            )
        return data_list

    def filter_data(self) -> list[dict]:
        """Apply ``filter_empty_gt`` and ``min_size`` of ``filter_cfg``, except in test mode.

        Returns:
            The data info of the remaining images.
        """
        options = {} if self.test_mode else self.filter_cfg or {}
        return [
            image
            for image in self.data_list
            if min(image['width'], image['height']) >= options.get('min_size', 0)
            and not (
                options.get('filter_empty_gt')
                and all(instance['ignore_flag'] for instance in image['instances'])
            )
        ]

    def _parse_record(self, record: _Record) -> dict[str, Any]:
        path = os.path.join(self.data_prefix['img'], f'{record.ID}.jpg')
        width, height = read_image_size(path, get_color_type(self.pipeline) or 'color')
        instances = [i for person in record.gtboxes or [] if (i := self._parse_instance(person))]
        return dict(
            img_id=str(record.ID), img_path=path, width=width, height=height, instances=instances
        )

    def _parse_instance(self, person: _Person) -> dict[str, Any] | None:
        check_choice('tag', person.tag, ('person', 'mask'))
        if person.tag == 'mask' and not self.ignore_regions:
            return None
        attribute_sets = [person.extra, person.head_attr] if self.box == 'head' else [person.extra]
        has_ignore_flag = any(attributes and attributes.ignore for attributes in attribute_sets)
        ignored = self.ignore_regions and (person.tag == 'mask' or has_ignore_flag)
        key = BOX_KEYS[self.box]
        # An ignore region needs only one of the three boxes.
        box = getattr(person, key) or (ignored and (person.fbox or person.vbox or person.hbox))
        if not box:
            raise ValueError(f'a {person.tag} has no {key}, which box={self.box!r} needs')
        x, y, width, height = box
        if width < 0 or height < 0:
            raise ValueError(
                f'{key} {list(box)} has a negative size; boxes are x, y, width, height'
            )
        return dict(bbox=[x, y, x + width, y + height], bbox_label=0, ignore_flag=int(ignored))

    def _drop_empty_boxes(self, data_list: list[dict]) -> None:
        """Remove the boxes without area, in place, and report them."""
        boxes = [instance['bbox'] for info in data_list for instance in info['instances']]
        if is_normalized(boxes):
            raise ValueError(
                f'{self.ann_file}: every box is normalized to 0..1; convert them to x, y, width, '
                'height in pixels'
            )
        dropped_image_ids = []
        for data_info in data_list:
            instances = data_info['instances']
            data_info['instances'] = [item for item in instances if _has_area(item['bbox'])]
            dropped_count = len(instances) - len(data_info['instances'])
            dropped_image_ids += [data_info['img_id']] * dropped_count
        if dropped_image_ids:
            warnings.warn(
                f'{self.ann_file}: {len(dropped_image_ids)} of {len(boxes)} boxes have no area, '
                f'first in image {dropped_image_ids[0]!r}; they are dropped',
                stacklevel=1,
            )


def _has_box_in_image(data_info: dict) -> bool:
    boxes = (instance['bbox'] for instance in data_info['instances'])
    width, height = data_info['width'], data_info['height']
    return any(x1 < width and y1 < height and x2 > 0 and y2 > 0 for x1, y1, x2, y2 in boxes)


def _has_area(box: list[float]) -> bool:
    return box[2] > box[0] and box[3] > box[1]


def describe_odgt_directory(root: Path, box: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Make the dataset configs for a directory with ``.odgt`` files and ``Images/``.

    Args:
        root: The directory. It has one file with ``train`` and one with ``val`` in its name, or a
            single file, which the dataset splits.
        box: The ``box`` option of ``OdgtDataset``.

    Returns:
        The configs of the training and the validation set, without pipelines.

    Raises:
        FileNotFoundError: If the names of the files do not identify the two splits.
    """
    file_names = sorted(path.name for path in root.glob('[!.]*.odgt'))

    def describe_split(split: str) -> dict[str, Any]:
        is_unsplit = len(file_names) == 1
        matches = [name for name in file_names if is_unsplit or split in name.lower()]
        if len(matches) != 1:
            raise FileNotFoundError(
                f'{root} needs exactly one .odgt file with {split!r} in its name, '
                f'but has {", ".join(file_names) or "no .odgt file"}'
            )
        return dict(
            type='mmdet_diou.OdgtDataset',
            data_root=str(root),
            ann_file=matches[0],
            data_prefix=dict(img='Images'),
            metainfo=dict(classes=OdgtDataset.METAINFO['classes']),
            box=box,
            **(dict(split=split) if is_unsplit else {}),
        )

    train_cfg, val_cfg = describe_split('train'), describe_split('val')
    if train_cfg == val_cfg:
        raise FileNotFoundError(
            f"{root}: {val_cfg['ann_file']} has both 'train' and 'val' in its name; rename it"
        )
    return train_cfg, val_cfg
