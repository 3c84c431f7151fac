import json
from contextlib import redirect_stdout
from io import StringIO

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmdet_diou.evaluation import evaluate
from tests.evaluation.coco_samples import make_random_scenes, write_coco_files

# Disjoint xywh boxes
BOX_A = [0, 0, 10, 20]
BOX_B = [30, 0, 10, 20]
BOX_C = [200, 200, 5, 5]


@pytest.mark.parametrize(('detector', 'published_miss_rate'), [('MLPD', 0.0758), ('MBNet', 0.0813)])
def test_evaluate_reproduces_published_kaist_miss_rates(
    real_data_directory, detector, published_miss_rate
):
    kaist_directory = real_data_directory / 'kaist'
    metrics = evaluate(
        kaist_directory / 'gt_reasonable.json', kaist_directory / f'{detector}_results.json'
    )
    assert list(metrics) == ['AP50', 'AP75', 'MR']
    assert metrics['MR'] == pytest.approx(published_miss_rate, abs=5e-5)


@pytest.mark.parametrize('max_detections', [2, 100])
@pytest.mark.parametrize('seed', range(4))
def test_evaluate_equals_pycocotools(tmp_path, seed, max_detections):
    paths = write_coco_files(tmp_path, *make_random_scenes(seed), image_count=13)
    with redirect_stdout(StringIO()):
        ground_truth = COCO(paths[0])
        coco_eval = COCOeval(ground_truth, ground_truth.loadRes(str(paths[1])), 'bbox')
        coco_eval.params.maxDets = [max_detections]
        coco_eval.evaluate()
        coco_eval.accumulate()
    precision = coco_eval.eval['precision'][[0, 5], :, :, 0, 0]
    actual = evaluate(*paths, interpolation='coco', max_detections=max_detections)
    expected = [values[values >= 0].mean() for values in precision]
    assert [actual['AP50'], actual['AP75']] == pytest.approx(expected, abs=1e-12)


def test_evaluate_ignores_detection_in_ignore_region(tmp_path):
    objects = [(0, BOX_A, 0), (0, BOX_B, 0), (0, [190, 190, 100, 100], 1.0)]  # a float iscrowd
    detections = [(0, BOX_C, 0.9), (0, BOX_A, 0.8), (0, BOX_B, 0.7)]
    metrics = evaluate(*write_coco_files(tmp_path, objects, detections))
    assert metrics == pytest.approx(dict(AP50=1, AP75=1, MR=0), abs=1e-9)


def test_evaluate_counts_images_without_objects_or_detections(tmp_path):
    # Four objects in ten images. By descending score: true positive, false positive, true positive.
    objects = [(0, BOX_A, 0), (0, BOX_B, 0), (8, BOX_A, 0), (9, BOX_A, 0)]
    detections = [(0, BOX_A, 0.9), (1, BOX_A, 0.8), (0, BOX_B, 0.7)]
    metrics = evaluate(*write_coco_files(tmp_path, objects, detections, image_count=10))
    assert metrics['AP50'] == pytest.approx(1 / 4 + 1 / 4 * 2 / 3)
    # The false positive gives an FPPI of 0.1, which is within the last five of the nine references.
    assert metrics['MR'] == pytest.approx((0.75**4 * 0.5**5) ** (1 / 9))


def test_evaluate_accepts_no_detections_but_rejects_no_objects(tmp_path):
    assert evaluate(*write_coco_files(tmp_path, [(0, BOX_A, 0)], [])) == dict(AP50=0, AP75=0, MR=1)
    with pytest.raises(ValueError, match='no objects'):
        evaluate(*write_coco_files(tmp_path, [(0, BOX_A, 1)], [(0, BOX_A, 0.5)]))


@pytest.mark.parametrize(
    ('gt_object', 'message'),
    [
        ((5, BOX_B, 0), r'annotations\[1\]: image_id 5 is not among'),
        ((0, BOX_B, 0, 0), r'annotations\[1\]: category_id 0 is not among .*\[7, 1, 3, 9\]'),
        ((0, [30, 0, -10, 20], 0), 'negative size'),
    ],
)
def test_evaluate_rejects_invalid_annotation(tmp_path, gt_object, message):
    with pytest.raises(ValueError, match=message):
        evaluate(*write_coco_files(tmp_path, [(0, BOX_A, 0), gt_object], [(0, BOX_A, 0.5)]))


def test_evaluate_converts_quoted_values(tmp_path):
    objects = [(0, [12, 30, '40.50', '60.00'], '0', 3), ('0', BOX_C, 0, '3')]
    detections = [('0', ['12', 30, 40.5, 60], '0.5', '3')]
    metrics = evaluate(*write_coco_files(tmp_path, objects, detections))
    assert metrics['AP50'] == metrics['AP75'] == 0.5


def test_evaluate_rejects_normalized_results_only_for_annotations_in_pixels(tmp_path):
    normalized_box = [0, 0, 0.1, 0.2]
    detections = [(0, normalized_box, 0.5)]
    assert evaluate(*write_coco_files(tmp_path, [(0, normalized_box, 0)], detections))['AP50'] == 1
    with pytest.raises(ValueError, match=r'results\.json: every bbox is normalized'):
        evaluate(*write_coco_files(tmp_path, [(0, BOX_A, 0)], detections))


def test_evaluate_clips_to_annotated_size_on_request(tmp_path):
    paths = write_coco_files(tmp_path, [(0, [0, 70, 10, 100], 0)], [(0, [0, 70, 10, 30], 0.5)])
    with pytest.raises(ValueError, match='image 0: clip_to_image needs width and height'):
        evaluate(*paths, clip_to_image=True)
    content = json.loads(paths[0].read_text())
    paths[0].write_text(json.dumps(dict(content, images=[dict(id=0, width=20, height=100)])))
    assert [evaluate(*paths)['AP50'], evaluate(*paths, clip_to_image=True)['AP75']] == [0, 1]


def test_evaluate_treats_ignore_key_as_ignore_region(tmp_path):
    paths = write_coco_files(tmp_path, [(0, BOX_A, 0), (0, BOX_B, 0)], [(0, BOX_A, 0.5)])
    content = json.loads(paths[0].read_text())
    content['annotations'][1]['ignore'] = 1
    paths[0].write_text(json.dumps(content))
    assert evaluate(*paths)['AP50'] == 1


def test_evaluate_accepts_byte_order_mark(tmp_path):
    paths = write_coco_files(tmp_path, *make_random_scenes(0), image_count=12)
    expected = evaluate(*paths)
    for path in paths:
        path.write_text(path.read_text(), encoding='utf-8-sig')
    assert evaluate(*paths) == expected


@pytest.mark.parametrize('extra_field', [None, '}, {', [{}, {}]])
def test_evaluate_is_independent_of_chunking_and_image_order(tmp_path, monkeypatch, extra_field):
    objects, detections = make_random_scenes(0)
    annotation_file, results_file = write_coco_files(tmp_path, objects, detections, image_count=12)
    expected = evaluate(annotation_file, results_file)
    entries = sorted(json.loads(results_file.read_text()), key=lambda entry: -entry['image_id'])
    entries = [dict(entry, extra=extra_field) for entry in entries]
    monkeypatch.setattr('mmdet_diou.utils.coco._CHUNK_BYTES', 300)
    results_file.write_text(json.dumps(entries, indent=1))
    assert evaluate(annotation_file, results_file) == expected
    entries[50]['score'] = None
    results_file.write_text(json.dumps(entries))
    with pytest.raises(ValueError, match=r'\$\[50\].score'):
        evaluate(annotation_file, results_file)


@pytest.mark.parametrize(
    ('detection', 'message'),
    [
        ((5, BOX_A, 0.5), 'results.json has image_id 5, which the annotations lack'),
        ((0, BOX_A, 0.5, 0), 'category_id 0'),
        ((0, BOX_A[:3], 0.5), r'results.json .* length 4.*\$\[0\].bbox'),
        ((0, BOX_A, float('nan')), 'results.json is not in COCO format'),
        ((0, BOX_A, 'NaN'), r'\$\[0\].score'),
        ((0, BOX_A, None), r'\$\[0\].score'),
    ],
)
def test_evaluate_reports_invalid_result(tmp_path, detection, message):
    with pytest.raises(ValueError, match=message):
        evaluate(*write_coco_files(tmp_path, [(0, BOX_A, 0)], [detection]))
