"""Generates the demo's dataset: crowded scenes of person-like shapes."""

from __future__ import annotations

import colorsys
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mmdet_diou.utils.files import write_atomically

IMAGE_SIZE = 128
_OUTLINE_COLOR = (30, 30, 30)

Box = tuple[int, int, int, int]  # x, y, width, height


def write_scenes(output_directory: Path, split: str, num_images: int, seed: int) -> None:
    """Generate one split of the dataset, with annotations in COCO format.

    Args:
        output_directory: The dataset root. The images are written to ``<split>/`` in it, and the
            annotations to ``<split>.json``.
        split: The name of the split, such as ``'train'``.
        num_images: The number of images.
        seed: The random seed. The same seed gives the same scenes.
    """
    generator = np.random.default_rng(seed)
    (output_directory / split).mkdir(parents=True, exist_ok=True)
    images: list[dict[str, int | str]] = []
    objects = []
    for image_id in range(num_images):
        boxes = _generate_boxes(generator)
        file_name = f'{split}/{image_id:05}.png'
        buffer = io.BytesIO()
        _render_image(boxes, generator).save(buffer, 'png', compress_level=1)
        write_atomically(output_directory / file_name, buffer.getvalue())
        images.append(dict(id=image_id, file_name=file_name, width=IMAGE_SIZE, height=IMAGE_SIZE))
        objects += [dict(image_id=image_id, bbox=box, area=box[2] * box[3]) for box in boxes]
    annotations = [
        dict(entry, id=i, category_id=1, iscrowd=0) for i, entry in enumerate(objects, 1)
    ]
    categories = [dict(id=1, name='figure')]
    coco_json = dict(info={}, images=images, annotations=annotations, categories=categories)
    write_atomically(output_directory / f'{split}.json', json.dumps(coco_json))


def _generate_boxes(generator: np.random.Generator) -> list[Box]:
    """Generate the boxes of a scene, in groups where each partly occludes the previous one."""
    boxes = []
    for _ in range(generator.integers(2, 5)):
        height = generator.uniform(34, 56)
        x = generator.uniform(0, IMAGE_SIZE - height * 0.6)
        y = generator.uniform(0, IMAGE_SIZE - height)
        direction = generator.choice([-1, 1])
        for _ in range(generator.integers(1, 4)):
            h = height * generator.uniform(0.92, 1.08)
            w = h * generator.uniform(0.55, 0.7)
            if 0 <= x <= IMAGE_SIZE - w and 0 <= y <= IMAGE_SIZE - h:
                boxes.append((int(x), int(y), int(w), int(h)))
            x += direction * w * generator.uniform(0.18, 0.45)
            y += h * generator.uniform(-0.05, 0.12)
    return boxes


def _render_image(boxes: list[Box], generator: np.random.Generator) -> Image.Image:
    """Draw a body and a head in a random color in each box, in order, on a random background."""
    background = generator.integers(150, 230, (4, 4, 3), dtype=np.uint8)
    image = Image.fromarray(background).resize((IMAGE_SIZE, IMAGE_SIZE))
    draw = ImageDraw.Draw(image)
    for x, y, w, h in boxes:
        rgb = colorsys.hsv_to_rgb(generator.random(), *generator.uniform(0.55, 1, 2))
        color = tuple(int(255 * channel) for channel in rgb)
        body = (x, y + h * 3 // 10, x + w - 1, y + h - 1)
        head = (x + w // 5, y, x + w - 1 - w // 5, y + h * 7 // 20)
        draw.rounded_rectangle(body, w // 4, fill=color, outline=_OUTLINE_COLOR)
        draw.ellipse(head, fill=color, outline=_OUTLINE_COLOR)
    return image
