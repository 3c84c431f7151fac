"""The overrides that point a detector at the user's dataset."""

from __future__ import annotations

from pathlib import Path

from mmdet.models import BaseMOTModel

from mmdet_diou.tools.config.inspection import ConfigNode, find_output_head
from mmdet_diou.tools.config.overrides import Overrides
from mmdet_diou.tools.errors import Reason, UsageError

from .classes import add_class_overrides
from .dataloaders import add_dataloader_overrides, check_pipelines, lacks_training_prompts
from .detection_limits import add_detection_limit_overrides
from .evaluators import add_evaluator_overrides
from .user_data import UserData


def add_data_overrides(
    overrides: Overrides, detector: ConfigNode, data: UserData, split_path: Path | None
) -> None:
    """Set the classes, the data loaders, the evaluators and the number of detections per image.

    Args:
        overrides: The overrides to add to.
        detector: The node of the detector in ``overrides.base_cfg``.
        data: The user's dataset.
        split_path: The file that will store the split of an unsplit dataset, if any.

    Raises:
        UsageError: If the model needs inputs or annotations that ``data`` does not have.
    """
    model = ConfigNode(('model',), overrides.base_cfg['model'])
    if issubclass(model.cls, BaseMOTModel) or detector.key_path != model.key_path:
        inputs = 'videos' if issubclass(model.cls, BaseMOTModel) else 'more than labeled images'
        raise UsageError(
            Reason.UNSUPPORTED_DETECTOR,
            f"--data does not apply: {model.format_type()} needs {inputs}; adapt its detector's "
            'own config instead',
        )
    find_output_head(detector)
    check_pipelines(overrides.base_cfg, data)

    overrides.notes += data.list_summary_lines()
    if lacks_training_prompts(overrides.base_cfg):
        overrides.notes.append(
            "Warning: the config can only be tested, because its training pipeline has no 'text' "
            "in meta_keys. To train, adapt one of the model's fine-tuning configs."
        )
    classes = overrides.define_variable('classes', data.classes)
    add_class_overrides(overrides, detector, classes)
    detection_limit = add_detection_limit_overrides(overrides, detector, data)
    add_dataloader_overrides(overrides, data, classes, split_path)
    add_evaluator_overrides(overrides, data, detection_limit)
