import pytest

from mmdet_diou import config_path
from mmdet_diou.tools import cli
from mmdet_diou.tools.config.loading import load_config
from mmdet_diou.tools.errors import Reason
from scripts.adapt_sweep import checks
from tests.tools.adapt_runs import RETINANET, load_adapt_output, run_rejected_adapt, write_config

CASCADE = 'mmdet::cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py'
DETR = 'mmdet::detr/detr_r18_8xb2-500e_coco.py'
YOLOX = 'mmdet::yolox/yolox_nano_8xb8-300e_coco.py'
SSD = 'mmdet::ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py'
FOVEABOX = 'mmdet::foveabox/fovea_r50_fpn_4xb4-1x_coco.py'
MASKFORMER = 'mmdet::maskformer/maskformer_r50_ms-16xb1-75e_coco.py'
SABL = 'mmdet::sabl/sabl-faster-rcnn_r50_fpn_1x_coco.py'
SOFT_TEACHER = 'mmdet::soft_teacher/soft-teacher_faster-rcnn_r50-caffe_fpn_180k_semi-0.1-coco.py'
SORT = 'mmdet::sort/sort_faster-rcnn_r50_fpn_8xb2-4e_mot17halftrain_test-mot17halfval.py'
STRONGSORT = (
    'mmdet::strongsort/strongsort_yolox_x_8xb4-80e_crowdhuman-mot17halftrain_test-mot17halfval.py'
)
SOLO = 'mmdet::solo/solo_r50_fpn_1x_coco.py'
YOLACT = 'mmdet::yolact/yolact_r50_1xb8-55e_coco.py'


def test_adapt_prints_commented_config_without_output_option(capsys):
    cli.main(['adapt', RETINANET, '--loss', 'ciou', '--nms', 'diou'])
    assert (
        capsys.readouterr().out
        == f"""_base_ = '{RETINANET}'
custom_imports = dict(imports=['mmdet_diou'])

model = dict(
    bbox_head=dict(
        # The loss needs boxes, not encoded deltas.
        reg_decoded_bbox=True,
        # L1Loss has a different scale. 2 is the GIoU weight in ATSS and GFL.
        loss_bbox=dict(type='mmdet_diou.CIoULoss', loss_weight=2.0),
    ),
    test_cfg=dict(nms=dict(type='diou_nms')),
)
tta_model = dict(tta_cfg=dict(nms=dict(type='diou_nms')))
"""
    )


@pytest.mark.parametrize(
    ('config_name', 'loss', 'nms'),
    [
        ('mmdet::retinanet/retinanet_r18_fpn_1x_coco.py', 'ciou', 'diou'),
        ('mmdet::atss/atss_r18_fpn_8xb8-amp-lsj-200e_coco.py', 'iou', 'feature'),
        ('mmdet::yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py', 'diou', 'greedy'),
        (SSD, 'ciou', 'diou'),
        (SSD, None, 'diou'),
        (YOLOX, 'giou', 'feature'),
        (DETR, 'ciou', None),
        (CASCADE, 'ciou', 'diou'),
    ],
)
def test_adapted_config_trains_and_predicts_with_plugin_loss_and_nms(config_name, loss, nms):
    checks.check_model_runs(
        checks.load_adapted_config(load_config(config_name), loss, nms), loss, nms
    )


@pytest.mark.parametrize(('loss', 'nms'), [('ciou', None), (None, 'diou')])
def test_check_model_runs_fails_for_unadapted_config(loss, nms):
    with pytest.raises(
        AssertionError, match='loss did not run' if loss else 'NMS received no boxes'
    ):
        checks.check_model_runs(load_config(YOLOX), loss, nms)


def test_adapt_preserves_other_keys_of_each_cascade_stage():
    base_cfg = load_config(CASCADE)
    stages = checks.load_adapted_config(base_cfg, 'diou', None).model.roi_head.bbox_head
    loss = dict(type='mmdet_diou.DIoULoss', loss_weight=12.0)
    assert stages == [
        dict(stage, reg_decoded_bbox=True, loss_bbox=loss)
        for stage in base_cfg.model.roi_head.bbox_head
    ]


@pytest.mark.parametrize(
    ('config_name', 'key', 'weight', 'reduction'),
    [
        (YOLOX, 'loss_bbox', 5.0, 'sum'),
        ('mmdet::fsaf/fsaf_r50_fpn_1x_coco.py', 'loss_bbox', 1.0, 'none'),
        (DETR, 'loss_iou', 2.0, 'mean'),
    ],
)
def test_adapt_keeps_weight_and_reduction_of_iou_based_loss(config_name, key, weight, reduction):
    loss = checks.load_adapted_config(load_config(config_name), 'ciou', None).model.bbox_head[key]
    assert (loss.type, loss.loss_weight) == ('mmdet_diou.CIoULoss', weight)
    assert loss.get('reduction', 'mean') == reduction


def test_adapt_replaces_only_loss_iou_in_detr(tmp_path):
    # DETR's weight of 2 is also the fallback for a dense head, so the base config sets another.
    base_path = tmp_path / 'base.py'
    base_path.write_text(
        f"_base_ = '{DETR}'\nmodel = dict(bbox_head=dict(loss_iou=dict(loss_weight=3.0)))\n"
    )
    base_cfg = load_config(str(base_path))
    head = checks.load_adapted_config(base_cfg, 'ciou', None).model.bbox_head
    assert head.loss_iou == dict(type='mmdet_diou.CIoULoss', loss_weight=3.0)
    assert head.loss_bbox == base_cfg.model.bbox_head.loss_bbox


def test_adapt_changes_tta_nms_with_test_cfg_nms():
    cfg = checks.load_adapted_config(load_config(YOLOX), None, 'diou')
    assert cfg.tta_model.tta_cfg.nms == dict(type='diou_nms', iou_threshold=0.65)


@pytest.mark.parametrize(
    ('config_name', 'options', 'reason', 'message'),
    [
        (DETR, '--nms diou', Reason.NO_NMS, "model.bbox_head.type='DETRHead' runs no NMS"),
        (YOLACT, '--nms diou', Reason.FIXED_NMS, 'Fast NMS'),
        (SOLO, '--loss iou', Reason.NO_BOX_LOSS, 'no box loss'),
        (MASKFORMER, '--loss iou', Reason.NO_BOX_LOSS, 'no box loss'),
        (FOVEABOX, '--loss iou', Reason.UNSUPPORTED_BOX_LOSS, "model.bbox_head.type='FoveaHead'"),
        (CASCADE, '--nms feature', Reason.NO_EMBEDDING_HEAD, "'CascadeRoIHead' has no FeatureNMS"),
        (SABL, '--nms feature', Reason.NO_EMBEDDING_HEAD, "roi_head.bbox_head.type='SABLHead'"),
        (SORT, '--loss ciou', Reason.FROZEN_DETECTOR, "model.type='DeepSORT' never trains"),
        (SORT, '--nms feature', Reason.FROZEN_DETECTOR, '--nms feature does not apply'),
        (STRONGSORT, '--nms feature', Reason.FROZEN_DETECTOR, "model.type='StrongSORT'"),
        (RETINANET, '', Reason.INVALID_ARGUMENT, 'one of --loss and --nms is required'),
        (RETINANET, '--nms diou -o a.txt', Reason.INVALID_ARGUMENT, 'a.txt must be a .py file'),
        (
            RETINANET,
            '--nms diou --retrofit a.pth',
            Reason.INVALID_ARGUMENT,
            'requires --nms feature',
        ),
        (
            RETINANET,
            '--nms feature --retrofit a.pth',
            Reason.INVALID_CHECKPOINT,
            'cannot read checkpoint a.pth',
        ),
        (
            SOFT_TEACHER,
            '--nms feature --retrofit a.pth',
            Reason.UNSUPPORTED_DETECTOR,
            "model.type='SoftTeacher'",
        ),
        (
            'retinanet_r50_fpn_1x_coco.py',
            '--nms diou',
            Reason.UNREADABLE_CONFIG,
            f'did you mean {RETINANET}?',
        ),
        (
            'mmdet::_base_/default_runtime.py',
            '--nms diou',
            Reason.NO_DETECTOR,
            'does not set model.type',
        ),
    ],
)
def test_adapt_reports_usage_error_on_one_line(capsys, config_name, options, reason, message):
    assert message in run_rejected_adapt(capsys, reason, config_name, *options.split())


def test_adapt_resets_work_dir_and_resume_of_base_config(tmp_path):
    (tmp_path / 'run.py').write_text(f"_base_ = '{RETINANET}'\nwork_dir = 'run'\nresume = True\n")
    cfg = checks.load_adapted_config(load_config(str(tmp_path / 'run.py')), 'ciou', None)
    assert cfg.work_dir is None and cfg.resume is False


@pytest.mark.parametrize(
    ('source', 'is_reset'),
    [
        ("work_dir = 'run'; launcher = 'none'; resume = True", True),  # saved by `--resume PATH`
        ("work_dir = 'test_run'; launcher = 'none'", True),  # saved by `mim test`
        ("work_dir = './weights'", True),  # saved by a script that tests its own checkpoint
        ('resume = True', True),
        ("work_dir = 'run'", False),
        ('', False),
    ],
)
def test_adapt_resets_load_from_only_of_previous_run(tmp_path, capsys, source, is_reset):
    base_path = write_config(tmp_path / 'run.py', f"load_from = 'weights/a.pth'\n{source}")
    cfg = load_adapt_output(base_path, '--loss', 'ciou')
    assert cfg.load_from == (None if is_reset else 'weights/a.pth')
    assert ("load_from='weights/a.pth'" in capsys.readouterr().err) == is_reset


@pytest.mark.parametrize(
    ('nms_source', 'expected'),
    [
        ("_delete_=True, type='nms', iou_thr=0.7", dict(iou_threshold=0.7)),
        ('iou_thr=0.7, class_agnostic=True', dict(iou_threshold=0.7, class_agnostic=True)),
        ("_delete_=True, type='soft_nms', iou_thr=0.7, min_score=0.1", dict(iou_threshold=0.7)),
        ("_delete_=True, type='soft_nms'", dict(iou_threshold=0.3)),
    ],
)
def test_adapt_keeps_effective_iou_threshold(tmp_path, nms_source, expected):
    source = f"""nms = dict({nms_source})
model = dict(test_cfg=dict(nms=dict(nms)))
tta_model = dict(tta_cfg=dict(nms=dict(nms)))"""
    cfg = load_adapt_output(write_config(tmp_path / 'base.py', source), '--nms', 'diou')
    assert cfg.model.test_cfg.nms == cfg.tta_model.tta_cfg.nms == dict(expected, type='diou_nms')


def test_adapt_changes_nms_of_frozen_detector():
    cfg = checks.load_adapted_config(load_config(SORT), None, 'diou')
    assert cfg.model.detector.test_cfg.rcnn.nms.type == 'diou_nms'


def test_adapt_rejects_loss_for_tracker_with_freeze_detector(tmp_path, capsys):
    base = 'mmdet::qdtrack/qdtrack_faster-rcnn_r50_fpn_4e_base.py'
    path = write_config(tmp_path / 'base.py', 'model = dict(freeze_detector=True)', base)
    stderr = run_rejected_adapt(capsys, Reason.FROZEN_DETECTOR, path, '--loss', 'ciou')
    assert 'freeze_detector=True' in stderr


@pytest.mark.parametrize(
    'config_name',
    [
        'diou_yolov3/yolov3_d53_ciou_8xb8-50k_voc0712.py',
        'diou_ssd/ssd300_r50_fpn_ciou_1xb32-120k_voc0712.py',
    ],
)
def test_adapt_replaces_only_loss_in_plugin_head(config_name):
    base_cfg = load_config(config_path(config_name))
    base_head = base_cfg.model.bbox_head
    loss = dict(type='mmdet_diou.GIoULoss', loss_weight=base_head.loss_bbox.loss_weight)
    head = checks.load_adapted_config(base_cfg, 'giou', None).model.bbox_head
    assert head == dict(base_head, loss_bbox=loss)
    assert checks.load_adapted_config(base_cfg, 'ciou', None).model.bbox_head == base_head
