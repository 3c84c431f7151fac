import pytest

from mmdet_diou.utils.ids import IdIndex, get_id_sort_key


def test_id_index_prefers_exact_match_and_rejects_ambiguous_id():
    index = IdIndex(['3', 3, '007', '7', 5, '9'])
    assert [index[key] for key in ('3', 3, '007', '5', '5.0', 5.0, 9)] == [0, 1, 2, 4, 4, 4, 5]
    for key in (7, 4, 'five'):
        with pytest.raises(KeyError):
            index[key]


def test_id_sort_key_orders_quoted_ids_as_numbers():
    assert sorted(['b', '10', 9, '1,a', '8'], key=get_id_sort_key) == ['8', 9, '10', '1,a', 'b']
