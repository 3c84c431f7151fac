import json
import math

import pytest
from mmdet.registry import DATASETS
from mmengine.config import Config
from PIL import Image

from mmdet_diou import config_path
from mmdet_diou.datasets import describe_folder

LOADER = [dict(type='LoadImageFromFile')]


def make_coco_content(**annotation_overrides):
    annotation = dict(id=1, image_id=5, category_id=9, bbox=[1, 2, 30, 40])
    return dict(
        images=[dict(id=5, file_name='a.jpg', width=64, height=64)],
        annotations=[{**annotation, **annotation_overrides}],
        categories=[dict(id=3, name="cat's ear"), dict(id=9, name='Hündin')],
    )


def write_json(path, data, encoding='utf-8'):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data, ensure_ascii=False), encoding)


def load_first_items(data_root):
    return [DATASETS.build(cfg).get_data_info(0) for cfg in describe_folder(data_root)]


@pytest.mark.parametrize(
    ('train_path', 'val_path', 'image_path'),
    [
        ('train.json', 'val.json', 'a.jpg'),
        ('annotations/train.json', 'annotations/val.json', 'images/a.jpg'),
        (
            'annotations/instances_train2017.json',
            'annotations/instances_val2017.json',
            'val2017/a.jpg',
        ),
        ('train/_annotations.coco.json', 'valid/_annotations.coco.json', 'valid/a.jpg'),
    ],
)
def test_describe_folder_finds_images_in_each_layout(tmp_path, train_path, val_path, image_path):
    write_json(tmp_path / train_path, make_coco_content())
    write_json(tmp_path / val_path, make_coco_content())
    assert load_first_items(tmp_path)[1]['img_path'] == str(tmp_path / image_path)


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16'])
def test_dataset_matches_categories_by_name_in_any_encoding(tmp_path, encoding):
    renumbered = dict(
        make_coco_content(category_id=0, area=math.nan), categories=[dict(id=0, name='Hündin')]
    )
    write_json(tmp_path / 'train.json', make_coco_content(), encoding)
    write_json(tmp_path / 'val.json', renumbered, encoding)
    for item in load_first_items(tmp_path):
        assert item['instances'] == [dict(bbox=[1, 2, 31, 42], bbox_label=1, ignore_flag=0)]


def test_small_config_reads_classes_from_data_root(tmp_path, monkeypatch):
    data_root = tmp_path / "it's my data"
    write_json(data_root / 'train.json', make_coco_content())
    write_json(data_root / 'val.json', make_coco_content())
    monkeypatch.setenv('DATA_ROOT', str(data_root))
    Config.fromfile(config_path('small/retinanet_r18_ciou_diou-nms.py')).dump(tmp_path / 'dump.py')
    cfg = Config.fromfile(tmp_path / 'dump.py')
    assert cfg.model.bbox_head.num_classes == 2
    assert DATASETS.build(cfg.test_dataloader.dataset).metainfo['classes'] == (
        "cat's ear",
        'Hündin',
    )


def load_dataset(directory, content, pipeline=()):
    """Build a dataset of `content`, and of a 64 x 64 image `a.jpg` unless that file exists."""
    if not (directory / 'a.jpg').exists():
        Image.new('RGB', (64, 64)).save(directory / 'a.jpg')
    write_json(directory / 'train.json', make_coco_content())
    write_json(directory / 'val.json', content)
    return DATASETS.build(dict(describe_folder(directory)[1], pipeline=pipeline))


def replace_image_fields(**fields):
    content = make_coco_content()
    content['images'][0].update(fields)
    return content


@pytest.mark.parametrize(
    'content',
    [
        make_coco_content(bbox=[1, 2, '30.0', '40.00']),
        make_coco_content(image_id='5', category_id='9'),
        make_coco_content(image_id=5.0, category_id=9.0),
        make_coco_content(ignore='0', iscrowd='0'),
        make_coco_content(ignore=None, iscrowd='false'),
        replace_image_fields(width='64', height='64.0'),
        replace_image_fields(width=None, height=None),
        replace_image_fields(id=5.0),
        replace_image_fields(width=0, height=0),
        dict(make_coco_content(), images=[dict(id=5, file_name='a.jpg')]),
    ],
)
def test_dataset_reads_unambiguous_variant_like_clean_file(tmp_path, content):
    data_info = load_dataset(tmp_path, content).get_data_info(0)
    assert repr((data_info['img_id'], data_info['width'], data_info['height'])) == '(5, 64, 64)'
    assert data_info['instances'] == [dict(bbox=[1, 2, 31, 42], bbox_label=1, ignore_flag=0)]


@pytest.mark.parametrize('flags', [dict(iscrowd='1'), dict(ignore=1), dict(ignore=True)])
def test_dataset_keeps_flagged_box_as_ignore_region(tmp_path, flags):
    (instance,) = load_dataset(tmp_path, make_coco_content(**flags)).get_data_info(0)['instances']
    assert instance['ignore_flag'] == 1


@pytest.mark.parametrize('name_on_disk', ['images/b.png', 'images\\b.png'])
def test_dataset_finds_file_name_with_backslashes(tmp_path, name_on_disk):
    (tmp_path / 'images').mkdir()
    Image.new('RGB', (64, 64)).save(tmp_path / name_on_disk)
    dataset = load_dataset(tmp_path, replace_image_fields(file_name='images\\b.png'), LOADER)
    assert dataset[0]['img'].shape == (64, 64, 3)


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        ([], 'val.json is not in COCO format: Expected `object`'),
        (make_coco_content(image_id=6), r'annotations\[0\]: image_id 6 is not .* images, \[5\]'),
        (make_coco_content(category_id=4), r'category_id 4 is not .* categories, \[3, 9\]'),
        (make_coco_content(bbox=[1, 2, '3,5', 4]), r'`\$.annotations\[0\].bbox\[2\]`'),
        (make_coco_content(bbox=[1, 2, 'nan', 4]), r'annotations\[0\].bbox\[2\]'),
        (make_coco_content(bbox=[1, 2, math.nan, 4]), r'annotations\[0\].bbox\[2\]'),
        (make_coco_content(bbox=[40, 2, -30, 4]), r'annotations\[0\]: .* has a negative size'),
        (make_coco_content(bbox=[0.1, 0.2, 0.5, 1.0]), 'every bbox is normalized to 0..1'),
        (make_coco_content(bbox=[100, 100, 5, 5]), '1 of 1 boxes are outside their image'),
        (make_coco_content(iscrowd=2), 'iscrowd and ignore must be 0 or 1, not 2 and 0'),
        (make_coco_content(ignore='maybe'), r'annotations\[0\].ignore'),
        (dict(make_coco_content(), categories=[dict(id=9)]), 'category without a name'),
        (dict(make_coco_content(), categories=[dict(id=9, name='dog')]), "'dog' is not a known"),
        (
            dict(make_coco_content(), categories=[dict(id=9, name='a'), dict(id=9, name='b')]),
            'same id to several categories: 9',
        ),
        (replace_image_fields(file_name=None), 'val.json, image 5: file_name is None'),
        (replace_image_fields(width=128), r'image 5: .* is 128x64, but .*a\.jpg loads as 64x64'),
        (
            dict(make_coco_content(), images=make_coco_content()['images'] * 2),
            'same id to several images: 5',
        ),
    ],
)
def test_dataset_rejects_invalid_annotations(tmp_path, content, message):
    with pytest.raises(ValueError, match=message) as error:
        load_dataset(tmp_path, content)
    assert '\n' not in str(error.value)


def test_describe_folder_rejects_unknown_layout(tmp_path):
    write_json(tmp_path / 'train.json', make_coco_content())
    with pytest.raises(FileNotFoundError, match='not a COCO-format directory'):
        describe_folder(tmp_path)


def test_dataset_warns_of_dropped_boxes(tmp_path):
    content = make_coco_content()
    content['annotations'] += make_coco_content(bbox=[5, 5, 0.5, 20])['annotations']
    with pytest.warns(UserWarning, match='1 of 2 boxes .* first in image 5; they are dropped'):
        assert len(load_dataset(tmp_path, content).get_data_info(0)['instances']) == 1


def test_dataset_warns_of_missing_image(tmp_path):
    with pytest.warns(UserWarning, match=r'1 images that do not exist, such as .*gone\.jpg'):
        dataset = load_dataset(tmp_path, replace_image_fields(file_name='gone.jpg'), LOADER)
    with pytest.raises(FileNotFoundError, match=r'gone\.jpg'):
        dataset[0]


@pytest.mark.parametrize('data', [b'', b'<html>Not found</html>', b'\xff\xd8\xff\xe0\x00\x10JF'])
def test_dataset_names_corrupt_image(tmp_path, data):
    (tmp_path / 'a.jpg').write_bytes(data)
    with pytest.raises(OSError, match=r'a\.jpg is empty or corrupt'):
        load_dataset(tmp_path, make_coco_content())


@pytest.mark.parametrize('file_name', ['b.jpg', 'b.png', 'b.tif'])
def test_dataset_size_equals_loaded_size_with_exif_orientation(tmp_path, file_name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new('RGB', (200, 100)).save(tmp_path / file_name, exif=exif)
    item = load_dataset(tmp_path, replace_image_fields(file_name=file_name, width=0), LOADER)[0]
    assert item['img'].shape[:2] == (item['height'], item['width']) == (200, 100)


def test_dataset_ignores_xmp_orientation_like_loader(tmp_path):
    xmp = b'<rdf:Description tiff:Orientation="6"/>'
    Image.new('RGB', (200, 100)).save(tmp_path / 'a.jpg', xmp=xmp)
    item = load_dataset(tmp_path, replace_image_fields(width=0), LOADER)[0]
    assert item['img'].shape[:2] == (item['height'], item['width']) == (100, 200)


def test_dataset_rejects_category_id_declared_as_number_and_text(tmp_path):
    content = make_coco_content()
    category = content['categories'][0]
    content['categories'].append(dict(category, id=str(category['id'])))
    with pytest.raises(ValueError, match='gives the same id to several categories'):
        load_dataset(tmp_path, content)


def test_dataset_rejects_stored_size_unless_loader_ignores_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new('RGB', (200, 100)).save(tmp_path / 'a.jpg', exif=exif)
    content = replace_image_fields(width=200, height=100)
    with pytest.raises(ValueError, match=r'200x100, but .* loads as 100x200; if it has an EXIF'):
        load_dataset(tmp_path, content, LOADER)
    loader = [dict(type='LoadImageFromFile', color_type='color_ignore_orientation')]
    assert load_dataset(tmp_path, content, loader)[0]['img'].shape == (100, 200, 3)


def test_dataset_trusts_annotated_size_with_custom_loader(tmp_path):
    (tmp_path / 'b.npy').write_bytes(b'not an image')
    dataset = load_dataset(tmp_path, replace_image_fields(file_name='b.npy'), [dict])
    assert dataset[0]['width'] == 64


@pytest.mark.parametrize(
    ('ann_file', 'image_directory'),
    [
        ('annotations/instances_default.json', 'images'),
        ('annotations/instances_default.json', 'images/default'),
        ('result.json', ''),
    ],
)
def test_describe_folder_splits_unsplit_export(tmp_path, ann_file, image_directory):
    (tmp_path / image_directory).mkdir(parents=True, exist_ok=True)
    images = [dict(id=index, file_name=f'{index}.png') for index in range(11)]
    for image in images:
        Image.new('RGB', (64, 64)).save(tmp_path / image_directory / image['file_name'])

    def load_split_ids():
        write_json(tmp_path / ann_file, dict(make_coco_content(), images=images))
        datasets = map(DATASETS.build, describe_folder(tmp_path))
        return [{dataset[i]['img_id'] for i in range(len(dataset))} for dataset in datasets]

    train_ids, val_ids = load_split_ids()
    assert (len(train_ids), len(val_ids)) == (9, 2) and train_ids | val_ids == set(range(11))
    images.reverse()
    assert load_split_ids() == [train_ids, val_ids]
