"""The size that an image has once the data pipeline has loaded it."""

from __future__ import annotations

import os

import mmcv
from mmcv.transforms import LoadImageFromFile
from mmengine.dataset import Compose
from PIL import Image

_EXIF_ORIENTATION = 0x0112
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


def get_color_type(pipeline: Compose) -> str | None:
    """Get the ``color_type`` with which a pipeline decodes images.

    Args:
        pipeline: The pipeline of a dataset.

    Returns:
        That of its ``LoadImageFromFile``, the default for an empty pipeline, or ``None`` if the
        pipeline loads images in another way.
    """
    for transform in pipeline.transforms:
        if isinstance(transform, LoadImageFromFile):
            return transform.color_type
    return None if pipeline.transforms else 'color'


def read_image_size(path: str, color_type: str = 'color') -> tuple[int, int]:
    """Read the size of an image, from its header where possible.

    Args:
        path: The path of the image.
        color_type: mmcv's decoding flag, which decides whether the EXIF orientation is applied.

    Returns:
        The width and the height of the decoded image.

    Raises:
        OSError: If the file does not exist, or is not an image.
    """
    try:
        with Image.open(path) as image:
            # Not `getexif`, which also reads XMP, unlike OpenCV, and would decode a whole PNG. A
            # TIFF has no such entry, and Pillow has already transposed its size.
            exif = Image.Exif()
            exif.load(image.info.get('exif', b''))
            orientation = exif.get(_EXIF_ORIENTATION)
            applies_orientation = color_type in ('color', 'grayscale')
            is_transposed = applies_orientation and orientation in _TRANSPOSING_ORIENTATIONS
            return (image.height, image.width) if is_transposed else image.size
    except FileNotFoundError:
        raise
    except (OSError, Image.DecompressionBombError):
        # OpenCV reads more formats and larger images, but fails an assertion on an empty file.
        pixels = mmcv.imread(path, color_type) if os.path.getsize(path) else None
    if pixels is None:
        raise OSError(f'the image {path} is empty or corrupt; replace it, or remove its entry')
    return pixels.shape[1], pixels.shape[0]
