"""Passes a dataset's annotations to its evaluator."""

from __future__ import annotations

from typing import Any

from mmdet.datasets import BaseDetDataset
from mmengine.structures import BaseDataElement


class GroundTruthDataset(BaseDetDataset):
    """A dataset whose test samples have the annotated ``instances``, whatever the ``meta_keys``.

    ``CrowdMetric``, and ``CocoMetric`` without an ``ann_file``, read their ground truth there.
    """

    def prepare_data(self, idx: int) -> Any:
        """Run the pipeline on image ``idx``, and in test mode add its annotations to the result."""
        data = super().prepare_data(idx)
        if self.test_mode and isinstance(data, dict):
            samples = data.get('data_samples')
            # Test-time augmentation yields one sample per view.
            for sample in samples if isinstance(samples, list) else [samples]:
                if isinstance(sample, BaseDataElement) and 'instances' not in sample:
                    sample.set_metainfo(dict(instances=self.get_data_info(idx)['instances']))
        return data
