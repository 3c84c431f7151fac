import json

import pytest
from PIL import ExifTags, Image

from mmdet_diou.datasets import OdgtDataset

PERSON = dict(tag='person', hbox=[30, 10, 20, 20], vbox=[20, 10, 40, 70], fbox=[-5, 10, 40, 120])
RECORDS = [
    dict(
        ID='1,a',
        gtboxes=[
            dict(PERSON, head_attr=dict(ignore=1), extra=dict(box_id=0, occ=1)),
            dict(PERSON, extra=dict(ignore=1)),
            dict(PERSON, tag='mask', extra=dict(ignore=0)),
        ],
    ),
    dict(ID='2,b', gtboxes=[]),
]
ODGT_TEXT = ''.join(json.dumps(record) + '\n' for record in RECORDS)
HEAD_BOX_TEXT = '"hbox": [30, 10, 20, 20], '


@pytest.fixture
def load_items(tmp_path):
    (tmp_path / 'Images').mkdir()
    for record in RECORDS:
        Image.new('RGB', (64, 48)).save(tmp_path / 'Images' / f'{record["ID"]}.jpg')

    def load_items(text=ODGT_TEXT, **options):
        (tmp_path / 'any name').write_bytes(text.encode())
        dataset = OdgtDataset(data_root=str(tmp_path), ann_file='any name', **options)
        return [dataset.get_data_info(index) for index in range(len(dataset))]

    return load_items


@pytest.mark.parametrize(
    ('box_type', 'expected_bbox', 'ignore_flags'),
    [
        ('visible', [20, 10, 60, 80], [0, 1, 1]),
        ('full', [-5, 10, 35, 130], [0, 1, 1]),
        ('head', [30, 10, 50, 30], [1, 1, 1]),
    ],
)
def test_odgt_dataset_loads_each_box_type(load_items, box_type, expected_bbox, ignore_flags):
    first_item, second_item = load_items(box=box_type)
    assert (first_item['img_id'], first_item['width'], first_item['height']) == ('1,a', 64, 48)
    assert first_item['instances'] == [
        dict(bbox=expected_bbox, bbox_label=0, ignore_flag=flag) for flag in ignore_flags
    ]
    assert second_item['instances'] == []


@pytest.mark.parametrize(
    'text',
    [
        '\ufeff' + ODGT_TEXT,
        ODGT_TEXT.replace('\n', '\r\n'),
        '\n  \n' + ODGT_TEXT.replace('\n', '\n\n\ufeff'),
        ODGT_TEXT.strip(),
        ODGT_TEXT.replace(', "gtboxes": []', '').replace('"tag": "person", ', ''),
        ODGT_TEXT.replace('{"box_id": 0, "occ": 1}', 'null').replace(HEAD_BOX_TEXT, ''),
    ],
)
def test_odgt_dataset_ignores_formatting_and_optional_fields(load_items, text):
    assert load_items(text) == load_items()


@pytest.mark.parametrize(
    ('line', 'error', 'message'),
    [
        ('{"ID": "2,b", "gtb', ValueError, 'truncated'),
        ('{"gtboxes": []}', ValueError, 'missing required field `ID`'),
        ('{"ID": "1,a"}', ValueError, "earlier line has the ID '1,a'"),
        ('{"ID": "2,b", "gtboxes": [{"fbox": [0, 0, 1, 1]}]}', ValueError, 'no vbox'),
        ('{"ID": "2,b", "gtboxes": [{"vbox": [0, 0, 1]}]}', ValueError, r'gtboxes\[0\].vbox'),
        ('{"ID": "2,b", "gtboxes": [{"vbox": [9, 9, -1, 1]}]}', ValueError, 'negative size'),
        ('{"ID": "2,b", "gtboxes": [{"tag": "car"}]}', ValueError, "not 'car'"),
        ('{"ID": "missing"}', FileNotFoundError, r'missing\.jpg'),
    ],
)
def test_odgt_dataset_reports_invalid_line_number(load_items, line, error, message):
    with pytest.raises(error, match=f'any name, line 3: .*{message}'):
        load_items(f'{json.dumps(RECORDS[0])}\n\n{line}\n')


def test_odgt_dataset_filters_empty_images_only_in_training(load_items):
    options = dict(filter_cfg=dict(filter_empty_gt=True))
    assert [len(load_items(**options)), len(load_items(**options, test_mode=True))] == [1, 2]


def test_odgt_dataset_applies_exif_orientation_to_image_size(load_items, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotated by 90 degrees
    Image.new('RGB', (64, 48)).save(tmp_path / 'Images/2,b.jpg', exif=exif)
    assert (load_items()[1]['width'], load_items()[1]['height']) == (48, 64)


def test_odgt_dataset_without_ignore_regions_keeps_every_person_and_no_mask(load_items):
    expected = dict(bbox=[20, 10, 60, 80], bbox_label=0, ignore_flag=0)
    assert load_items(ignore_regions=False)[0]['instances'] == [expected] * 2


def test_odgt_dataset_converts_quoted_numbers(load_items):
    text = ODGT_TEXT.replace('[20, 10, 40, 70]', '["20", 10, "40.0", 70]')
    assert load_items(text.replace('"ignore": 0', '"ignore": "0"')) == load_items()


def test_odgt_dataset_warns_of_boxes_without_area(load_items):
    with pytest.warns(UserWarning, match="1 of 3 boxes have no area, first in image '1,a'"):
        items = load_items(ODGT_TEXT.replace('[20, 10, 40, 70]', '[20, 10, 0, 70]', 1))
    assert len(items[0]['instances']) == 2


def test_odgt_dataset_rejects_normalized_boxes(load_items):
    with pytest.raises(ValueError, match='every box is normalized'):
        load_items(ODGT_TEXT.replace('[20, 10, 40, 70]', '[0.2, 0.1, 0.4, 0.7]'))


def test_odgt_dataset_names_line_of_empty_image(load_items, tmp_path):
    (tmp_path / 'Images/2,b.jpg').write_bytes(b'')
    with pytest.raises(OSError, match=r'line 2: the image .*2,b\.jpg is empty or corrupt'):
        load_items()


@pytest.mark.parametrize(
    'fields',
    [
        dict(gt_boxes=[PERSON]),
        dict(gtboxes=[dict(PERSON, vbox=[64, 0, 9, 9])]),
        dict(gtboxes=[dict(PERSON, vbox=[5, 5, 0, 0])]),
    ],
)
def test_dataset_rejects_file_without_usable_box(load_items, fields):
    with pytest.raises(ValueError, match='has no box within its image; each line needs gtboxes'):
        load_items(json.dumps(dict(ID='1,a', **fields)))
