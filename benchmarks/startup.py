"""Times the import and the first calls in a new process: ``python -m benchmarks.startup``."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys

_SCRIPT = """
import json, time, torch, mmdet.models
boxes = torch.tensor([[0., 0, 9, 9]])
steps = {
    'import mmdet_diou': 'import mmdet_diou',
    'first NMS': 'mmdet_diou.ops.diou_nms(boxes, torch.ones(1))',
    'then the first loss': 'mmdet_diou.ops.ciou_loss(boxes, boxes)',
}
seconds_by_step = {}
for name, code in steps.items():
    start = time.perf_counter()
    exec(code)
    seconds_by_step[name] = time.perf_counter() - start
print(json.dumps(seconds_by_step))
"""


def main() -> None:
    """Print the median time of each step over five processes."""
    # An additional first run fills the kernel cache, and is excluded.
    runs = [json.loads(subprocess.check_output([sys.executable, '-c', _SCRIPT])) for _ in range(6)]
    for step in runs[0]:
        print(f'{step}: {statistics.median(run[step] for run in runs[1:]):.3f} s')


if __name__ == '__main__':
    main()
