"""The schema of COCO's annotation and result files, and their one parser."""

from __future__ import annotations

import codecs
import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from .ids import Id, IdIndex

FiniteFloat = Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)]
_Flag = bool | FiniteFloat | None

# A normalized coordinate may exceed 1 a little, for a box that reaches outside its image.
_MAX_NORMALIZED_VALUE = 1.5
_FLAG_VALUES = (0, 1, None)
_CHUNK_BYTES = 100_000
_BETWEEN_OBJECTS = re.compile(rb'}[ \t\r\n]*,[ \t\r\n]*{')


class CocoImage(msgspec.Struct, gc=False):
    """An entry of ``images``. Evaluation needs only its ``id``."""

    id: Id
    file_name: str | None = None
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None

    def __post_init__(self) -> None:
        if isinstance(self.id, float) and self.id.is_integer():
            self.id = int(self.id)

    @property
    def size(self) -> tuple[int, int] | None:
        """The width and the height, or ``None`` if either is missing or 0."""
        return (round(self.width), round(self.height)) if self.width and self.height else None


class CocoCategory(msgspec.Struct):
    """An entry of ``categories``. Evaluation needs only its ``id``."""

    id: Id
    name: Any = None


class CocoAnnotation(msgspec.Struct, gc=False):
    """An entry of ``annotations``. ``bbox`` is x, y, width, height."""

    image_id: Id
    category_id: Id
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: _Flag = 0
    ignore: _Flag = 0
    id: Any = None

    @property
    def is_ignore_region(self) -> bool:
        """Whether ``iscrowd`` or ``ignore`` is set."""
        return bool(self.iscrowd or self.ignore)


class CocoMaskAnnotation(CocoAnnotation, gc=False):
    """An entry of ``annotations`` with its mask, which takes most of the time to decode."""

    segmentation: Any = None


AnnotationT = TypeVar('AnnotationT', bound=CocoAnnotation)
_StructT = TypeVar('_StructT', bound=msgspec.Struct)


class CocoFile(msgspec.Struct, Generic[AnnotationT]):
    """The content of an annotation file."""

    images: list[CocoImage]
    annotations: list[AnnotationT]
    categories: list[CocoCategory] | None = None


class _Entry(msgspec.Struct, gc=False):
    id: Id


class _References(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id


class _IdFile(msgspec.Struct):
    images: list[_Entry]
    categories: list[_Entry]
    annotations: list[_References] = []


class _CategoryFile(msgspec.Struct):
    categories: list[CocoCategory]


class CocoDetection(msgspec.Struct, gc=False):
    """An entry of a results file. ``bbox`` is x, y, width, height."""

    image_id: Id
    category_id: Id
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    score: FiniteFloat


_DETECTIONS_DECODER = msgspec.json.Decoder(list[CocoDetection], strict=False)


def read_coco_file(path: str | Path, annotation_type: type[AnnotationT]) -> CocoFile[AnnotationT]:
    """Read and validate an annotation file. Quoted numbers and flags are converted.

    Args:
        path: The path of the file.
        annotation_type: ``CocoAnnotation``, or ``CocoMaskAnnotation`` to decode masks too.

    Returns:
        The entries, in the order of the file. Each annotation has its ids exactly as ``images`` and
        ``categories`` declare them. A file without ``categories`` gets one for each id in use.

    Raises:
        ValueError: If the file does not follow the schema, an id is repeated or undeclared, or a
            box is not x, y, width, height in pixels.
    """
    schema = CocoFile[annotation_type]  # type: ignore[valid-type]
    content: CocoFile[AnnotationT] = _decode_file(path, schema)
    if not content.categories:
        category_ids = dict.fromkeys(annotation.category_id for annotation in content.annotations)
        content.categories = [CocoCategory(category_id) for category_id in category_ids]
    _resolve_ids(content.annotations, content.images, content.categories, path)
    _check_annotations(content, path)
    return content


def read_coco_categories(path: str | Path) -> list[CocoCategory]:
    """Read only the categories of an annotation file.

    Args:
        path: The path of the file.

    Returns:
        The categories, in the order of the file.

    Raises:
        ValueError: If the file is not JSON, or has no valid ``categories``.
    """
    return _decode_file(path, _CategoryFile).categories


def check_exact_ids(path: str | Path) -> None:
    """Reject an annotation that pycocotools would drop, because no declared id equals its own.

    Args:
        path: The path of an annotation file.

    Raises:
        ValueError: If the file is not in COCO format, or has such an annotation.
    """
    content = _decode_file(path, _IdFile)
    for key, entries in dict(image_id=content.images, category_id=content.categories).items():
        declared_ids = {entry.id for entry in entries}
        for index, annotation in enumerate(content.annotations):
            if getattr(annotation, key) not in declared_ids:
                raise ValueError(
                    f'{path}, annotations[{index}]: {key} {getattr(annotation, key)!r} is not '
                    'declared with that value and type, so CocoDataset drops the annotation; '
                    'correct it, or for a quoted number use mmdet_diou.CocoFolderDataset'
                )


def get_category_names(content: CocoFile, path: str | Path) -> dict[Id, str]:
    """Get the name of each category, for a caller that matches classes by name.

    Args:
        content: The result of ``read_coco_file``.
        path: The path of that file, for the error message.

    Returns:
        The name of each category id, in the order of the file.

    Raises:
        ValueError: If a category has no name.
    """
    names = {category.id: category.name for category in content.categories or []}
    for category_id, name in names.items():
        if name is None:
            raise ValueError(f'{path} has a category without a name, of id {category_id!r}')
    return names


def is_normalized(box_groups: Iterable[ArrayLike]) -> bool:
    """Check whether boxes are in coordinates of 0..1 instead of pixels.

    Args:
        box_groups: Boxes, or arrays of boxes. The search stops at the first one in pixels.

    Returns:
        Whether no coordinate is much above 1, and at least one is not an integer.
    """
    has_fraction = False
    for boxes in map(np.asarray, box_groups):
        if boxes.max(initial=0) > _MAX_NORMALIZED_VALUE:
            return False
        has_fraction |= bool((boxes % 1).any())
    return has_fraction


def _decode_file(path: str | Path, schema: type[_StructT]) -> _StructT:
    data = Path(path).read_bytes()
    try:
        try:
            return msgspec.json.decode(data, type=schema, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError):
            # Four times slower, but it reads all that Python writes, such as a NaN in `area`.
            return msgspec.convert(json.loads(data), schema, strict=False)
    except (msgspec.ValidationError, ValueError) as error:
        raise ValueError(f'{path} is not in COCO format: {error}') from None


def _resolve_ids(
    annotations: Sequence[CocoAnnotation],
    images: list[CocoImage],
    categories: list[CocoCategory],
    path: str | Path,
) -> None:
    """Replace the ids of each annotation with the declared ones, in place."""
    image_ids = [image.id for image in images]
    if len(set(image_ids)) < len(images):
        repeated_id = Counter(image_ids).most_common(1)[0][0]
        raise ValueError(f'{path} gives the same id to several images: {repeated_id!r}')
    names: dict[Id, object] = {}
    id_by_text: dict[str, Id] = {}
    for category in categories:
        is_respelled = id_by_text.setdefault(str(category.id), category.id) != category.id
        if is_respelled or names.setdefault(category.id, category.name) != category.name:
            raise ValueError(f'{path} gives the same id to several categories: {category.id!r}')

    for key, list_name, declared_ids in [
        ('image_id', 'images', image_ids),
        ('category_id', 'categories', list(names)),
    ]:
        inds = IdIndex(declared_ids)
        for index, annotation in enumerate(annotations):
            try:
                setattr(annotation, key, declared_ids[inds[getattr(annotation, key)]])
            except KeyError as error:
                raise ValueError(
                    f'{path}, annotations[{index}]: {key} {error} is not among the ids of '
                    f'{list_name}, {reprlib.repr(declared_ids)}; correct or remove the annotation'
                ) from None


def _check_annotations(content: CocoFile, path: str | Path) -> None:
    for index, annotation in enumerate(content.annotations):
        if annotation.bbox[2] < 0 or annotation.bbox[3] < 0:
            raise ValueError(
                f'{path}, annotations[{index}]: bbox {list(annotation.bbox)} has a negative size; '
                'it must be x, y, width, height'
            )
        if annotation.iscrowd not in _FLAG_VALUES or annotation.ignore not in _FLAG_VALUES:
            raise ValueError(
                f'{path}, annotations[{index}]: iscrowd and ignore must be 0 or 1, not '
                f'{annotation.iscrowd or 0:g} and {annotation.ignore or 0:g}'
            )
    # Without image sizes, evaluation is valid in any unit.
    has_pixel_sizes = any(
        max(image.size or (0, 0)) > _MAX_NORMALIZED_VALUE for image in content.images
    )
    boxes = [annotation.bbox for annotation in content.annotations]
    if has_pixel_sizes and is_normalized(boxes):
        raise ValueError(
            f'{path}: every bbox is normalized to 0..1, such as {list(boxes[0])}; convert them to '
            'x, y, width, height in pixels'
        )


def iterate_coco_detections(path: str | Path) -> Iterator[list[CocoDetection]]:
    """Read a results file in chunks.

    For 4 million detections, decoding the whole file at once takes 1.4 times as long and four times
    the memory.

    Args:
        path: The path of the file.

    Yields:
        Consecutive lists of detections; at least one, which may be empty.

    Raises:
        ValueError: If the file does not follow the schema.
    """
    yielded_count = 0
    try:
        for chunk in _split_json_list(path):
            detections = _DETECTIONS_DECODER.decode(chunk)
            yielded_count += len(detections)
            yield detections
    except (msgspec.DecodeError, UnicodeDecodeError):
        # Either a chunk ended inside an entry, or the error needs its position in the whole file.
        data = Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)
        try:
            yield _DETECTIONS_DECODER.decode(data)[yielded_count:]
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ValueError(f'{path} is not in COCO format: {error}') from None


def _split_json_list(path: str | Path) -> Iterator[bytes]:
    """Split a JSON list of objects into shorter lists, whose decoded form fits the CPU's cache."""
    with open(path, 'rb') as file:
        pending = [file.read(_CHUNK_BYTES).removeprefix(codecs.BOM_UTF8)]
        while block := file.read(_CHUNK_BYTES):
            if separator := _BETWEEN_OBJECTS.search(block):
                yield b''.join([*pending, block[: separator.start()], b'}]'])
                pending = [b'[{']
                block = block[separator.end() :]
            pending.append(block)
    yield b''.join(pending)
