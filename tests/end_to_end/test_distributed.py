from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.utils import ddp_worker, models
from tests.utils.processes import run_python


def test_ddp_ranks_agree_when_one_has_no_objects(tmp_path):
    def run_rank(rank):
        run_python(
            '-m',
            ddp_worker.__name__,
            str(rank),
            tmp_path,
            cwd=Path(__file__).parents[2],
            OMP_NUM_THREADS='1',
        )
        return torch.load(tmp_path / f'{rank}.pth')

    with ThreadPoolExecutor(2) as pool:
        (updates, metrics), (rank1_updates, rank1_metrics) = pool.map(run_rank, range(2))
    assert updates.keys() > models.EMBEDDING_HEADS.keys()
    for name, update in updates.items():
        assert update.isfinite().all() and update.any() and update.equal(rank1_updates[name]), name
    assert metrics == rank1_metrics == ddp_worker.evaluate_images(range(ddp_worker.NUM_IMAGES))
    # Of five objects, four are matched at IoU 0.5 and two at 0.75, after two false positives. The
    # FPPI is then 0.4, which is within the last two of the nine references.
    expected = {
        'crowd/AP50': 4 / 5 * 4 / 6,
        'crowd/AP75': 2 / 5 * 2 / 4,
        'crowd/MR': (1 / 5) ** (2 / 9),
    }
    assert metrics == pytest.approx(expected)
