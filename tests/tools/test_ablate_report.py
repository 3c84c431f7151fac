"""The statistics and the reports, on cells with chosen metrics."""

import json
import math
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from scipy import stats

from mmdet_diou.tools.ablate.cells import Cell
from mmdet_diou.tools.ablate.formatting import build_tables, format_conclusions
from mmdet_diou.tools.ablate.metrics import select_metrics
from mmdet_diou.tools.ablate.plots import plot_validation_curves
from mmdet_diou.tools.ablate.report import write_report
from mmdet_diou.tools.ablate.results import collect_results
from mmdet_diou.tools.ablate.significance import adjust_p_values
from mmdet_diou.tools.ablate.variants import Variant
from mmdet_diou.tools.errors import UsageError

# By variant, the AP of each seed with greedy NMS and with DIoU-NMS
METRICS = dict(
    baseline=([0.39, 0.40, 0.41], [0.395, 0.404, 0.416]),
    iou=([0.38, 0.41, 0.44], [0.37, 0.42, 0.44]),
    ciou=([0.49, 0.50, 0.51], [0.49, 0.50, 0.51]),
)


def write_cells(directory, metrics, key='coco/bbox_mAP'):
    """Write cells as `RecordingHook` does. A value of None is a test that has not run."""
    cells = []
    for name, (greedy_values, diou_values) in metrics.items():
        variant = Variant(name, 'Loss', {}, dict(greedy={}, diou={}))
        for seed, values in enumerate(zip(greedy_values, diou_values)):
            cells.append(Cell(variant, seed, directory / f'{name}{seed}'))
            for nms_name, value in zip(('greedy', 'diou'), values):
                path = cells[-1].get_metrics_path(nms_name)
                path.parent.mkdir(parents=True)
                if value is not None:
                    path.write_text(json.dumps({key: value}))
    return cells


def collect(directory, metrics, key='coco/bbox_mAP'):
    return collect_results(write_cells(directory, metrics, key), 'config.py', {}, ())


def test_tables_show_mean_deviation_and_relative_improvement(tmp_path):
    results = collect(tmp_path, METRICS)
    greedy_table, diou_table, nms_table = build_tables(results)
    assert greedy_table.rows == [
        ['baseline (Loss)', '3', '40.0 ± 1.0', '–'],
        ['iou (Loss)', '3', '41.0 ± 3.0', '+2.5 %'],
        ['ciou (Loss)', '3', '50.0 ± 1.0', '+25.0 % *'],
    ]
    assert diou_table.rows[2][2:] == ['50.0 ± 1.0', '+25.0 % *']
    assert nms_table.rows == [['baseline', '+0.5 *'], ['iou', '+0.0'], ['ciou', '+0.0']]
    assert [sentence.rpartition(': ')[2] for sentence in format_conclusions(results)] == [
        'ciou +10.0 AP.',
        'baseline +0.5 AP.',
    ]


def test_p_values_match_scipy(tmp_path):
    summaries = [row['metrics']['AP'] for row in collect(tmp_path, METRICS)['rows']]
    expected = stats.ttest_ind(METRICS['ciou'][0], METRICS['baseline'][0], equal_var=False).pvalue
    assert summaries[2]['vs_reference']['p_value'] == pytest.approx(expected)
    assert summaries[2]['vs_reference']['adjusted_p_value'] == pytest.approx(2 * expected)
    expected = stats.ttest_rel(*METRICS['baseline']).pvalue
    assert summaries[3]['vs_greedy']['p_value'] == pytest.approx(expected)
    assert summaries[3]['vs_greedy']['adjusted_p_value'] == pytest.approx(3 * expected)


def test_adjust_p_values_applies_holm_correction():
    # In ascending order the factors are 4, 3, 2 and 1, and no value is below the previous one.
    assert adjust_p_values([0.04, 0.01, 0.6, 0.03]) == pytest.approx([0.09, 0.04, 0.6, 0.09])
    assert adjust_p_values([0.7, 0.8]) == [1, 1]


def test_constant_rounding_step_is_not_significant(tmp_path):
    rows = collect(tmp_path, dict(iou=([0.4, 0.5, 0.6], [0.401, 0.501, 0.601])))['rows']
    difference = rows[1]['metrics']['AP']['vs_greedy']
    # t is 0.001 / (0.001 / sqrt(6) / sqrt(3)). With 2 degrees of freedom,
    # p = 1 - t / sqrt(t² + 2).
    assert difference['p_value'] == pytest.approx(1 - math.sqrt(18 / 20))
    assert difference['exceeds_noise'] is False


def test_one_seed_has_no_deviation_or_significance(tmp_path):
    results = collect(tmp_path, dict(iou=([0.4], [0.4]), ciou=([0.5], [0.5])))
    assert build_tables(results)[0].rows[1][1:] == ['1', '50.0', '+25.0 %']
    assert all('noise is unknown' in sentence for sentence in format_conclusions(results))


def test_rows_use_finished_tests_only(tmp_path):
    metrics = dict(iou=([0.0, 0.0], [0.0, 0.0]), ciou=([0.1, 0.3, None], [None, 0.4, None]))
    greedy_table, diou_table, nms_table = build_tables(collect(tmp_path, metrics))
    assert greedy_table.rows[1][1:] == ['2', '20.0 ± 14.1', '–']  # relative to an AP of 0
    assert diou_table.rows[1][1:3] == ['1', '40.0']
    assert nms_table.rows[1] == ['ciou', '+10.0']


def test_lower_miss_rate_is_improvement(tmp_path):
    results = collect(tmp_path, dict(iou=([0.5], [0.5]), ciou=([0.4], [0.4])), 'crowd/MR')
    assert build_tables(results)[0].rows[1][3] == '+20.0 %'


@pytest.mark.parametrize(
    'requested, keys, expected',
    [
        (
            '',
            'coco/segm_mAP coco/bbox_mAP_75 coco/bbox_mAP',
            'AP=coco/bbox_mAP AP75=coco/bbox_mAP_75',
        ),
        ('', 'pascal_voc/GIoU_AP pascal_voc/AP', 'AP=pascal_voc/AP'),
        ('', 'crowd/AP50 crowd/AP75 crowd/MR', 'AP50=crowd/AP50 AP75=crowd/AP75'),
        ('', 'crowd_human/mAP crowd_human/mMR', 'AP50=crowd_human/mAP'),
        ('', 'my/f1', 'my/f1=my/f1'),
        ('MR segm_mAP', 'coco/segm_mAP crowd/MR', 'MR=crowd/MR segm_mAP=coco/segm_mAP'),
    ],
)
def test_select_metrics_finds_evaluator_keys(requested, keys, expected):
    selection = select_metrics(requested.split(), keys.split())
    assert ' '.join(f'{name}={key}' for name, key in selection.items()) == expected


def test_select_metrics_lists_keys_for_unknown_name():
    with pytest.raises(UsageError, match=r'--metrics AP90 .* coco/bbox_mAP'):
        select_metrics(['AP', 'AP90'], ['coco/bbox_mAP'])


def test_validation_curve_is_mean_of_finished_cells():
    def make_cell(status, values):
        points = [
            dict(iteration=10 * epoch, epoch=epoch, metrics={'coco/bbox_mAP': value})
            for epoch, value in values.items()
        ]
        return dict(variant='iou', status=status, validation=points)

    cells = [make_cell('finished', {1: 0.1, 2: 0.3}), make_cell('finished', {2: 0.5})]
    cells.append(make_cell('failed', {1: 0.9}))
    (line,) = plot_validation_curves(cells, 'AP').axes[0].lines
    assert line.get_xydata().tolist() == [[1, 10], [2, 40]]
    assert plot_validation_curves(cells, 'AP75') is None


@pytest.mark.parametrize('suffix', ['html', 'md'])
def test_report_shows_user_text_as_text(tmp_path, suffix):
    text = '<b>a</b> | _b_ *c* [d](e) `f` &amp; {{ g }} \\ Größe'
    cells = write_cells(tmp_path, dict(iou=([0.4, None], [0.4, None])), key=text)
    cells[1].failure_path.write_text(json.dumps(['train', text]))
    write_report(collect_results(cells, text, {'key': text}, ()), tmp_path)
    page = (tmp_path / f'ablation.{suffix}').read_text(encoding='utf-8')
    if suffix == 'md':
        page = MarkdownIt().enable('table').render(page)
    parser, chunks = HTMLParser(), []
    parser.handle_data = chunks.append
    parser.feed(page)
    assert chunks.count(text) >= 3  # a column of each table
    for prefix in ('key=', 'in train: '):
        assert any(prefix + text in chunk for chunk in chunks)
    assert '<b>' not in page and '40.0' in chunks
