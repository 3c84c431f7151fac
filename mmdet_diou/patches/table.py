"""The table of every attribute of MMDetection, mmcv and mmengine that the import replaces.

No patch changes the results of a config that names nothing of this package. docs/patches.md is
generated from this table.

The guards wrap methods that run at each step, not constructors: with ``--cfg-options``, the package
is imported while the model is being built, when its constructors are already running.
"""

from mmdet.models import (
    AnchorHead,
    BaseDetector,
    BaseMOTModel,
    DetTTAModel,
    PISARoIHead,
    RPNHead,
    RTMDetInsHead,
    SingleStageDetector,
    SSDHead,
    YOLOXHead,
)
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.detectors.single_stage_instance_seg import SingleStageInstanceSegmentor
from mmdet.models.layers import bbox_nms
from mmdet.utils import large_image
from mmengine.registry import Registry
from mmengine.runner import CheckpointLoader

from mmdet_diou.models.head_capabilities import find_heads_declaring
from mmdet_diou.postprocess.nms_config import MMCV_NMS_MODULE

from . import (
    bare_names,
    checkpoints,
    fast_selection,
    loss_guard,
    merging,
    mmdeploy_guard,
    nms_dispatch,
    nms_guard,
    ssd,
    weighted_anchors,
)
from .patching import Patch, apply_patch, find_overriding_subclasses

PATCHES = (
    # Type names
    Patch(
        Registry,
        'get',
        bare_names.resolve_bare_name,
        "Resolves a name without the prefix, such as `Lamb`, unless it is another class's.",
    ),
    Patch(
        Registry,
        '__contains__',
        bare_names.exclude_bare_name,
        'Keeps such a name available to code that registers its class only if the name is unused.',
    ),
    # NMS dispatch
    Patch(
        MMCV_NMS_MODULE,
        'batched_nms',
        nms_dispatch.dispatch_batched_nms,
        'mmcv has no NMS registry, so registered types are routed here.',
    ),
    *(
        Patch(
            head_class,
            '_bbox_post_process',
            nms_dispatch.dispatch_dense_head_nms,
            '`batched_nms` takes only boxes, but an entry may need fields such as `embeddings`.',
        )
        for head_class in (BaseDenseHead, YOLOXHead)
    ),
    Patch(
        RPNHead,
        '_bbox_post_process',
        nms_dispatch.dispatch_rpn_nms,
        'The method would discard voted boxes. Also lets a registered NMS stop at `max_per_img`.',
    ),
    Patch(
        RTMDetInsHead,
        '_bbox_mask_post_process',
        nms_dispatch.dispatch_mask_head_nms,
        'The method would discard voted boxes. Also lets a registered NMS stop at `max_per_img`.',
    ),
    Patch(
        bbox_nms,
        'multiclass_nms',
        nms_dispatch.limit_multiclass_nms,
        'Lets a registered NMS stop after `max_num` detections.',
    ),
    # Batched prediction
    Patch(
        BaseDenseHead,
        'predict_by_feat',
        fast_selection.predict_with_fast_selection,
        'With a registered NMS type, the batch is processed at once, and only the selected priors '
        'are decoded.',
    ),
    Patch(
        YOLOXHead,
        'predict_by_feat',
        fast_selection.predict_yolox_with_fast_selection,
        'Does the same for YOLOX, which overrides the method.',
    ),
    # Training
    Patch(
        AnchorHead,
        'loss_by_feat_single',
        weighted_anchors.decode_only_weighted_anchors,
        'With an IoU-family loss, only the anchors with a nonzero weight are decoded.',
    ),
    # Merging of views
    Patch(
        DetTTAModel,
        '_merge_single_sample',
        merging.merge_augmented_views,
        'The NMS over augmented views would undo FeatureNMS.',
    ),
    Patch(
        large_image,
        'merge_results_by_nms',
        merging.merge_tiles,
        'The NMS over the tiles of a large image would undo FeatureNMS, and would discard the '
        'scores and boxes that a registered type changes.',
    ),
    # NMS guard
    Patch(
        BaseDetector,
        'forward',
        nms_guard.check_detector_nms,
        'Rejects a registered type at a key that no head reads, and at the first training step an '
        '`nms` dict that would fail in validation.',
    ),
    Patch(
        BaseDetector,
        'add_pred_to_datasample',
        nms_guard.check_nms_key_paths,
        'Rejects such a key also where `predict` is called directly, as trackers do.',
    ),
    *(
        Patch(
            head_class,
            str(capabilities.empty_input_method),
            nms_guard.validate_nms_arguments,
            'The method skips NMS without candidates, which would hide an invalid `nms` dict.',
        )
        for head_class, capabilities in find_heads_declaring('empty_input_method').items()
    ),
    *(
        Patch(
            subclass,
            capabilities.predict_method,
            nms_guard.reject_ignored_nms_type,
            'The head would silently ignore a registered NMS type.',
        )
        for head_class, capabilities in find_heads_declaring('nms_ignore_reason').items()
        for subclass in find_overriding_subclasses(head_class, capabilities.predict_method)
    ),
    *(
        Patch(
            detector_class,
            'extract_feat',
            mmdeploy_guard.require_rewriters,
            "Without this package's rewriters, MMDeploy would export plain NMS for some heads.",
        )
        for detector_class in (SingleStageDetector, SingleStageInstanceSegmentor)
    ),
    # Loss guard
    *(
        Patch(
            head_class,
            str(capabilities.decoding_method),
            loss_guard.require_reg_decoded_bbox,
            'Without `reg_decoded_bbox=True`, an IoU-family loss would train on encoded deltas.',
        )
        for head_class, capabilities in find_heads_declaring('decoding_method').items()
    ),
    *(
        Patch(
            subclass,
            capabilities.loss_method,
            loss_guard.reject_loss_on_encoded_values,
            'The head would pass encoded values to an IoU-family loss, with any setting.',
        )
        for head_class, capabilities in find_heads_declaring('encoded_losses').items()
        for subclass in find_overriding_subclasses(head_class, capabilities.loss_method)
    ),
    Patch(
        PISARoIHead,
        'bbox_loss',
        loss_guard.reject_loss_with_pisa_reweighting,
        "PISA's `carl` and `isr` would pass encoded deltas to an IoU-family loss.",
    ),
    *(
        Patch(
            model_class,
            'forward',
            loss_guard.check_loss_inputs,
            'A custom head may pass encoded values to an IoU-family loss through none of the '
            'methods above, so the values of the first training steps are checked.',
        )
        for model_class in (BaseDetector, BaseMOTModel)
    ),
    # Upstream fixes
    Patch(
        CheckpointLoader,
        'load_checkpoint',
        checkpoints.load_with_runner_globals,
        "torch 2.6 and later reject the training history in mmengine's checkpoints.",
    ),
    Patch(
        SSDHead,
        '_predict_by_feat_single',
        ssd.add_missing_loss_cls,
        'MMDetection 3.3.0 reads `loss_cls` in prediction, which `SSDHead` lacks.',
    ),
)


def apply_patches() -> None:
    """Apply every patch in ``PATCHES``. Calling it again changes nothing."""
    for patch in PATCHES:
        apply_patch(patch)
