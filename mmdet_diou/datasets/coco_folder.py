"""A COCO-format dataset that is checked against its images, and matches classes by name."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from typing import Any

from mmdet.datasets import BaseDetDataset, CocoDataset

from mmdet_diou.registry import DATASETS, register_class
from mmdet_diou.utils.coco import (
    CocoImage,
    CocoMaskAnnotation,
    get_category_names,
    read_coco_file,
)
from mmdet_diou.utils.ids import Id

from .ground_truth import GroundTruthDataset
from .image_size import get_color_type, read_image_size
from .splits import SplitSelector


@register_class(DATASETS)
class CocoFolderDataset(GroundTruthDataset, CocoDataset):
    """``CocoDataset`` for boxes, in files as annotation tools write them.

    Categories are matched by name, so the splits may number and order them differently. The size of
    each image is read from its file, and must equal the annotated size if there is one.

    Args:
        *args: The arguments of ``CocoDataset``.
        split: ``'val'`` for a fifth of the file's images, ``'train'`` for the others, or ``None``
            for all. A hash of each ``file_name`` decides, so the split is the same in every run.
        split_seed: The seed of that hash.
        split_file: A JSON file whose ``val`` lists the ``file_name`` of each validation image, in
            place of the hash. All other images are for training.
        **kwargs: The options of ``CocoDataset``. ``metainfo`` must have the ``classes``.

    Raises:
        ValueError: If the annotations are invalid, or do not match the images or the classes.
        OSError: If an image is empty or corrupt.
    """

    METAINFO = BaseDetDataset.METAINFO  # not COCO's classes and palette

    def __init__(
        self,
        *args: Any,
        split: str | None = None,
        split_seed: int = 0,
        split_file: str | None = None,
        **kwargs: Any,
    ) -> None:
        self._split_selector = SplitSelector(split, split_seed, split_file)
        self.split = split
        super().__init__(*args, **kwargs)

    def load_data_list(self) -> list[dict]:
        """Read the annotation file, and the header of each image.

        Returns:
            MMDetection's data info of each image, in the order of the file.
        """
        content = read_coco_file(self.ann_file, CocoMaskAnnotation)
        names = get_category_names(content, self.ann_file)
        # `CocoDataset`'s parser and filter read these three. Here a category's id is its name.
        self.cat_ids = list(map(str, self.metainfo['classes']))
        self.cat2label = {name: label for label, name in enumerate(self.cat_ids)}
        self.cat_img_map: dict[str, list[Id]] = {name: [] for name in self.cat_ids}

        annotations_by_image: dict[Id, list[dict]] = defaultdict(list)
        for annotation in content.annotations:
            name = str(names[annotation.category_id])
            if name not in self.cat2label:
                raise ValueError(
                    f'{self.ann_file}, annotation {annotation.id}: category {name!r} is not a '
                    "known class; add it to the training file's categories"
                )
            annotations_by_image[annotation.image_id].append(
                dict(
                    bbox=annotation.bbox,
                    area=annotation.bbox[2] * annotation.bbox[3],
                    category_id=name,
                    iscrowd=annotation.is_ignore_region,
                    segmentation=annotation.segmentation,
                )
            )
            self.cat_img_map[name].append(annotation.image_id)

        image_infos = self._read_image_infos(self._select_images(content.images))
        raw_annotations = [annotations_by_image[info['img_id']] for info in image_infos]
        data_list = [
            self.parse_data_info(dict(raw_img_info=info, raw_ann_info=annotations))
            for info, annotations in zip(image_infos, raw_annotations)
        ]
        self._report_dropped_boxes(data_list, raw_annotations)
        return data_list

    def _select_images(self, images: list[CocoImage]) -> list[CocoImage]:
        names = [str(image.file_name) for image in images]
        self.image_names = self._split_selector.select_names(names, self.ann_file)
        return [image for image, name in zip(images, names) if name in self.image_names]

    def _read_image_infos(self, images: list[CocoImage]) -> list[dict]:
        """Get the ``img_id``, ``file_name``, ``width`` and ``height`` that the parser needs."""
        color_type = get_color_type(self.pipeline)
        image_infos = []
        missing_paths = []
        for image in images:
            location = f'{self.ann_file}, image {image.id!r}'
            file_name = self._resolve_file_name(image, location)
            path = os.path.join(self.data_prefix['img'], file_name)
            if image.size is None:
                size = read_image_size(path, color_type or 'color')
            elif color_type is None:  # only the pipeline's own loader may know the format
                size = image.size
            elif not os.path.exists(path):  # `indices` or the filter may yet exclude the image
                size = image.size
                missing_paths.append(path)
            else:
                size = read_image_size(path, color_type)
                _check_image_size(location, path, size, image.size)
            width, height = size
            image_infos.append(
                dict(img_id=image.id, file_name=file_name, width=width, height=height)
            )
        if missing_paths:
            warnings.warn(
                f'{self.ann_file} lists {len(missing_paths)} images that do not exist, such as '
                f'{missing_paths[0]}; loading one will fail',
                stacklevel=1,
            )
        return image_infos

    def _resolve_file_name(self, image: CocoImage, location: str) -> str:
        file_name = image.file_name
        if not file_name:
            raise ValueError(f'{location}: file_name is {file_name!r}')
        # A Windows path, unless unpacking an archive has put the backslashes into the name
        if '\\' in file_name and not os.path.exists(
            os.path.join(self.data_prefix['img'], file_name)
        ):
            return file_name.replace('\\', '/')
        return file_name

    def _report_dropped_boxes(
        self, data_list: list[dict], raw_annotations: list[list[dict]]
    ) -> None:
        dropped_image_ids = [
            data_info['img_id']
            for data_info, annotations in zip(data_list, raw_annotations)
            for _ in range(len(annotations) - len(data_info['instances']))
        ]
        if not dropped_image_ids:
            return
        annotation_count = sum(map(len, raw_annotations))
        problem = (
            f'{self.ann_file}: {len(dropped_image_ids)} of {annotation_count} boxes are outside '
            f'their image or under a pixel wide or high, first in image {dropped_image_ids[0]!r}'
        )
        if len(dropped_image_ids) == annotation_count:
            raise ValueError(f'{problem}; bbox must be x, y, width, height in pixels')
        warnings.warn(f'{problem}; they are dropped', stacklevel=1)


def _check_image_size(
    location: str, path: str, actual: tuple[int, int], annotated: tuple[int, int]
) -> None:
    if actual == annotated:
        return
    if actual == annotated[::-1]:
        hint = (
            'if it has an EXIF orientation that the boxes ignore, give LoadImageFromFile '
            "color_type='color_ignore_orientation'; otherwise swap width and height"
        )
    else:
        hint = 'the boxes must be in the pixels of the file, so scale them and correct the size'
    raise ValueError(
        f'{location}: the annotated size is {annotated[0]}x{annotated[1]}, but {path} loads as '
        f'{actual[0]}x{actual[1]}; {hint}'
    )
