from contextlib import nullcontext

import pytest
import torch

from tests.utils import models

DENSE_HEAD_NAMES = [name for name in models.EMBEDDING_HEADS if 'RoI' not in name]


@pytest.mark.parametrize('head_name', DENSE_HEAD_NAMES)
def test_dense_head_trains_and_predicts_under_autocast(head_name):
    model = models.build_with_embedding_head(head_name)
    head = model.bbox_head
    features = model.extract_feat(models.make_images())
    samples = [models.make_data_sample(), models.make_data_sample(models.GT_BOXES[:1])]
    with torch.autocast('cpu', torch.bfloat16):
        *maps, embeddings = head(features, deferred=True)
        assert maps[0][0].dtype == torch.bfloat16
        maps = [[level.float() for level in levels] for levels in maps]  # for mmcv's CPU kernels
        gt_instances = [sample.gt_instances for sample in samples]
        img_metas = [sample.metainfo for sample in samples]
        loss = head.loss_by_feat(*maps, embeddings, gt_instances, img_metas)['loss_embedding']
        pred_instances = head.eval().predict(features, samples)[0]
    loss.backward()
    assert loss.dtype == pred_instances.embeddings.dtype == torch.float32
    assert len(pred_instances) > 0
    assert head.embedding.output.weight.grad.abs().sum() > 0


@pytest.mark.parametrize('raises', [False, True], ids=['returns', 'raises'])
@pytest.mark.parametrize('head_name', DENSE_HEAD_NAMES)
def test_dense_head_releases_positive_samples_after_loss_by_feat(head_name, raises):
    model = models.build_with_embedding_head(head_name)
    head = model.bbox_head
    image_counts = set()

    def record_image_count(module, args):
        # The head has assigned its targets by the time it calls a loss.
        image_counts.add(len(head._positive_samples))
        if raises:
            raise RuntimeError('loss_cls failed')

    head.loss_cls.register_forward_pre_hook(record_image_count)
    samples = [models.make_data_sample(), models.make_data_sample(models.GT_BOXES[:1])]
    gt_instances = [sample.gt_instances for sample in samples]
    img_metas = [sample.metainfo for sample in samples]
    outputs = head(model.extract_feat(models.make_images()))
    with pytest.raises(RuntimeError, match='loss_cls failed') if raises else nullcontext():
        head.loss_by_feat(*outputs, gt_instances, img_metas)
    assert image_counts == {2}
    assert head._positive_samples is None


def test_dense_head_uses_overridden_decoding():
    model = models.build_with_embedding_head('RetinaHead')
    head = model.bbox_head.eval()
    samples = [models.make_data_sample(), models.make_data_sample()]
    features = model.extract_feat(models.make_images())
    expected = head.predict(features, samples)

    class LabelOffsetHead(type(head)):
        def _decode_candidates(self, *args):
            batch_candidates, prior_inds = super()._decode_candidates(*args)
            for candidates in batch_candidates:
                candidates.labels = candidates.labels + 10
            return batch_candidates, prior_inds

    head.__class__ = LabelOffsetHead
    for actual_image, expected_image in zip(head.predict(features, samples), expected, strict=True):
        expected_image.labels += 10
        assert len(actual_image) > 0
        torch.testing.assert_close(actual_image.to_dict(), expected_image.to_dict())


def test_dense_head_uses_overridden_embedding_lookup():
    model = models.build_with_embedding_head('RetinaHead').eval()
    head = model.bbox_head

    class DoublingTower(type(head.embedding)):
        def from_maps(self, *args):
            return [2 * embeddings for embeddings in super().from_maps(*args)]

    head.embedding.__class__ = DoublingTower
    outputs = head(model.extract_feat(models.make_images()))
    [detections] = head.predict_by_feat(*outputs, [models.make_data_sample().metainfo])
    assert detections.embeddings.norm(dim=1).mean().item() == pytest.approx(2)
