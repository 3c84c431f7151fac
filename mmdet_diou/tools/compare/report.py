"""Writes a comparison as JSON, and as a self-contained HTML page."""

from __future__ import annotations

import io
import json
from pathlib import Path

from PIL import Image

from mmdet_diou.tools.reporting import create_template_environment, encode_data_uri, render_png
from mmdet_diou.utils.files import write_atomically

from . import formatting, plots
from .bootstrap import NUM_BOOTSTRAP_SAMPLES
from .comparison import Comparison
from .evaluator_check import format_evaluator_check
from .recommendation import format_embedding_assessment, format_recommendation
from .schema import METRIC_NAMES, Results
from .visualization import draw_comparison
from .work_directory import IMAGE_FILE_NAME, REPORT_FILE_NAME, RESULTS_FILE_NAME


def write_report(comparison: Comparison, results: Results, work_dir: Path) -> None:
    """Write ``results.json``, ``comparison.png`` and ``report.html``.

    Args:
        comparison: The results of every method.
        results: The output of ``collect_results`` for ``comparison``.
        work_dir: The output directory, which must exist.

    Raises:
        OSError: If a file cannot be written. That file keeps its previous content.
    """
    detections_png = render_png(draw_comparison(comparison), dpi=100)
    environment = create_template_environment(__package__)
    environment.filters.update(
        format_setting=formatting.format_setting,
        format_percent=formatting.format_percent,
        format_difference=formatting.format_difference,
    )
    html = environment.get_template('report.html').render(
        results,
        metric_names=METRIC_NAMES,
        num_bootstrap_samples=NUM_BOOTSTRAP_SAMPLES,
        current_label=formatting.CURRENT_LABEL,
        selection_label=formatting.SELECTION_LABEL,
        split_description=formatting.format_splits(results),
        recommendation_statement=format_recommendation(results),
        embedding_statement=format_embedding_assessment(results),
        evaluator_statement=format_evaluator_check(results['evaluator_check']),
        sweep_chart=encode_data_uri(render_png(plots.plot_threshold_sweep(comparison))),
        curves_chart=encode_data_uri(render_png(plots.plot_precision_recall(comparison))),
        density_chart=encode_data_uri(render_png(plots.plot_recall_by_density(comparison))),
        detections_image=encode_data_uri(_convert_to_jpeg(detections_png), 'jpeg'),
    )
    write_atomically(work_dir / IMAGE_FILE_NAME, detections_png)
    write_atomically(work_dir / REPORT_FILE_NAME, html)
    write_atomically(work_dir / RESULTS_FILE_NAME, json.dumps(results, indent=1, default=repr))


def _convert_to_jpeg(png: bytes) -> bytes:
    buffer = io.BytesIO()
    Image.open(io.BytesIO(png)).convert('RGB').save(buffer, 'jpeg')
    return buffer.getvalue()
