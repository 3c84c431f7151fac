"""Print a Markdown table of this package's speed against the fastest baseline of each case."""

from __future__ import annotations

import argparse
import warnings
from importlib import import_module
from pathlib import Path

import torch

from .harness import BenchmarkOptions, measure_case

# The module and the function that generate each suite's cases. The modules are imported on demand,
# because the first three suites do not need MMDetection.
SUITES = {
    'nms': ('nms', 'generate_cases'),
    'losses': ('losses', 'generate_cases'),
    'evaluation': ('evaluation', 'generate_cases'),
    'soft-nms': ('soft_nms', 'generate_cases'),
    'compile': ('deploy', 'generate_compile_cases'),
    'onnx': ('deploy', 'generate_onnx_cases'),
    'heads': ('heads', 'generate_cases'),
    'box-step': ('box_step', 'generate_cases'),
    'detectors': ('detectors', 'generate_cases'),
    'tower': ('detectors', 'generate_tower_cases'),
    'trained': ('trained', 'generate_cases'),
}


def main() -> None:
    """Run the suites that the command line selects, and print one table row for each case."""
    parser = argparse.ArgumentParser(prog='python -m benchmarks', description=__doc__)
    parser.add_argument('--suites', nargs='+', choices=SUITES, default=list(SUITES))
    parser.add_argument('--match', default='', help='run only the cases whose name contains this')
    parser.add_argument('--device', type=torch.device, default='cpu')
    parser.add_argument('--threads', type=int, default=torch.get_num_threads())
    parser.add_argument('--seed', type=int, default=0)
    parser.add_argument('--seconds', type=float, default=1.0, help='the minimum time for each case')
    parser.add_argument(
        '--detectors',
        nargs='+',
        type=Path,
        default=[],
        metavar='CHECKPOINT',
        help="RetinaNet checkpoints for the 'trained' suite, each in its work directory",
    )
    args = parser.parse_args()
    options = BenchmarkOptions(args.device, args.seed, args.seconds, args.detectors)
    torch.set_num_threads(args.threads)
    warnings.filterwarnings('ignore', module='torch|mm')

    print(f'torch {torch.__version__}, {args.device}, {args.threads} threads, seed {args.seed}\n')
    print('| Work | Time | Baseline | Baseline time | Speedup |\n|---|--:|---|--:|--:|')
    for suite in args.suites:
        module_name, function_name = SUITES[suite]
        torch.manual_seed(args.seed)
        generate_cases = getattr(import_module(f'.{module_name}', __package__), function_name)
        for case in generate_cases(options):
            if args.match not in case.name or not case.baselines:
                continue
            result = measure_case(case, options)
            cells = [
                case.name,
                _format_duration(result.seconds),
                result.baseline_name,
                _format_duration(result.baseline_seconds),
                f'{result.baseline_seconds / result.seconds:.3g}×',
            ]
            print('|', ' | '.join(cells), '|', flush=True)


def _format_duration(seconds: float) -> str:
    # From these bounds on, three significant digits would round to 1,000.
    if seconds < 9.995e-4:
        return f'{seconds * 1e6:.3g} µs'
    if seconds < 0.9995:
        return f'{seconds * 1e3:.3g} ms'
    return f'{seconds:.3g} s'


if __name__ == '__main__':
    main()
