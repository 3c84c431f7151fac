"""Writes small datasets for the tests of ``adapt --data``."""

import json

from PIL import Image

from tests.tools.adapt_runs import load_adapt_output, write_config
from tests.utils.models import MMDET_CONFIG_DIRECTORY

BOX = [8, 8, 32, 40]


def write_coco_file(path, image_directory, image_names, classes, object_count=2, with_masks=False):
    """Write 64 x 64 images, whose objects cycle through `classes`, and their annotations."""
    image_directory.mkdir(parents=True, exist_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    for name in image_names:
        Image.new('RGB', (64, 64), 'gray').save(image_directory / name)
    segmentation = [[8, 8, 40, 8, 40, 48, 8, 48]] if with_masks else []
    content = dict(
        images=[dict(id=index, file_name=name) for index, name in enumerate(image_names)],
        categories=[dict(id=index + 1, name=name) for index, name in enumerate(classes)],
        annotations=[
            dict(
                image_id=image_id,
                category_id=index % len(classes) + 1,
                bbox=BOX,
                segmentation=segmentation,
            )
            for image_id in range(len(image_names))
            for index in range(object_count)
        ],
    )
    path.write_text(json.dumps(content))


def write_dataset(directory, classes=('cat', 'dog'), train_count=4, **options):
    """Write `train.json`, and a `val.json` that numbers the classes in reverse."""
    train_names = [f'train_{index}.png' for index in range(train_count)]
    write_coco_file(directory / 'train.json', directory, train_names, classes, **options)
    write_coco_file(directory / 'val.json', directory, ['val.png'], classes[::-1], **options)
    return directory


def write_odgt_file(path, image_ids):
    (path.parent / 'Images').mkdir(parents=True, exist_ok=True)
    person = dict(tag='person', vbox=BOX, fbox=[8, 8, 32, 50])
    for image_id in image_ids:
        Image.new('RGB', (64, 64)).save(path.parent / f'Images/{image_id}.jpg')
    path.write_text(''.join(json.dumps(dict(ID=id_, gtboxes=[person])) + '\n' for id_ in image_ids))


def get_builtin_path(name):
    """Get the path of a built-in config by its file name."""
    return next(MMDET_CONFIG_DIRECTORY.rglob(f'{name}.py'))


def adapt_builtin(directory, name, *args, source=''):
    """Adapt a child of a built-in config. Its base is a path, which loads faster than a name."""
    base_path = write_config(directory / 'base.py', source, get_builtin_path(name))
    return load_adapt_output(base_path, *args)
