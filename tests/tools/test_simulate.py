import json

import numpy as np
import pytest

from mmdet_diou.tools import cli
from mmdet_diou.tools.simulate import descent
from tests.tools.compare_runs import capture_error
from tests.utils import oracle


def test_simulate_reproduces_figure_3b_with_published_step(tmp_path):
    cli.main(['simulate', '--points', '200', '--work-dir', str(tmp_path)])
    errors = json.loads((tmp_path / 'errors.json').read_text())
    assert {loss_type: len(curve) for loss_type, curve in errors.items()} == dict.fromkeys(
        descent.OVERLAP_TYPE_BY_LOSS, 200
    )
    # Errors read from the paper's Figure 3(b), in millions, for 5,000 points
    for loss_type, expected in dict(
        giou=[3.65, 2.6, 1.87, 1.5], diou=[0.72, 0.41, 0.40, 0.0]
    ).items():
        actual = [errors[loss_type][step - 1] * 5000 / 200 / 1e6 for step in (40, 80, 160, 200)]
        assert actual == pytest.approx(expected, rel=0.03, abs=0.01)
    assert {path.stem for path in tmp_path.glob('*.png')} == {'figure_1', 'figure_3b', 'figure_4'}


@pytest.mark.parametrize('loss_type', descent.OVERLAP_TYPE_BY_LOSS)
def test_descent_kernel_applies_equation_4_with_exact_step(loss_type):
    generator = np.random.default_rng(0)
    boxes = np.vstack([generator.uniform(-1.5, 1.5, (2, 40)), generator.uniform(0.4, 2, (2, 40))])
    target = [-1, -0.25, 1, 0.25]
    expected = []
    for x, y, w, h in boxes.T:
        corners = [x - w / 2, y - h / 2, x + w / 2, y + h / 2]
        x1, y1, x2, y2 = oracle.compute_gradient(loss_type, corners, target)
        gradient = np.array([x1 + x2, y1 + y2, (x2 - x1) / 2, (y2 - y1) / 2])
        expected.append([x, y, w, h] - 0.1 * (2 - oracle.compute_iou(corners, target)) * gradient)
    errors = np.zeros((1, 40))
    descent.build_descent_kernel(loss_type, 'exact')(boxes, 2.0, 0.5, np.array([0.1]), errors)
    np.testing.assert_allclose(boxes.T, expected, atol=1e-8)
    np.testing.assert_allclose(errors[0], abs(np.subtract(expected, [0, 0, 2, 0.5])).sum(axis=1))


def test_generate_anchor_centers_covers_disk_evenly():
    x, y = descent.generate_anchor_centers(5000)
    assert descent.CASES_PER_POINT * len(x) == 1_715_000 and np.hypot(x, y).max() < 3
    assert np.mean((abs(x - 1) < 1) & (abs(y) < 1)) == pytest.approx(4 / (9 * np.pi), rel=0.02)


@pytest.mark.parametrize('points', ['0', '-5', '1.5', '1000000'])
def test_simulate_rejects_invalid_point_count(points, capsys):
    with pytest.raises(SystemExit):
        cli.main(['simulate', '--points', points])
    assert '--points: must be an integer' in capsys.readouterr().err


@pytest.mark.parametrize('file_name', ['errors.json', 'figure_1.png'])
def test_simulate_keeps_previous_file_on_full_disk(fill_disk_at, tmp_path, capsys, file_name):
    (tmp_path / file_name).write_text('previous')
    fill_disk_at(file_name)
    args = ['simulate', '--points', '1', '--work-dir', str(tmp_path)]
    message = capture_error(capsys, cli.main, args)
    assert 'No space left on device' in message and str(tmp_path / file_name) in message
    assert (tmp_path / file_name).read_text() == 'previous' and not list(tmp_path.glob('.*'))
