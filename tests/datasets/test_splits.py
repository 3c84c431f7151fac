import json

import pytest

from mmdet_diou.datasets.splits import SplitSelector

NAMES = ['a', 'b', 'c', '7']


def select_names(tmp_path, split, content):
    (tmp_path / 'split.json').write_bytes(content)
    return SplitSelector(split, 0, str(tmp_path / 'split.json')).select_names(NAMES, 'all.json')


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16'])
def test_split_file_selects_listed_names(tmp_path, encoding):
    content = json.dumps(dict(val=['b', 7])).encode(encoding)
    assert select_names(tmp_path, 'val', content) == {'b', '7'}
    assert select_names(tmp_path, 'train', content) == {'a', 'c'}


def test_split_file_warns_of_unknown_names(tmp_path):
    with pytest.warns(UserWarning, match="1 images that are not in all.json, such as 'z'"):
        assert select_names(tmp_path, 'val', b'{"val": ["a", "z"]}') == {'a'}


@pytest.mark.parametrize(
    ('content', 'expected'),
    [
        (b'{"val": ["z"]}', 'lists 0 of the 4 images'),
        (b'{"val": ["a", "b", "c", "7"]}', 'lists 4 of the 4 images'),
        (b'{"train": []}', 'missing required field `val`'),
        (b'', 'split.json is invalid'),
    ],
)
def test_invalid_split_file_is_rejected(tmp_path, content, expected):
    with pytest.raises(ValueError, match=expected):
        select_names(tmp_path, 'train', content)
