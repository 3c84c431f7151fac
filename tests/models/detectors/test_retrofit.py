import copy

import pytest
import torch

from tests.utils import models


def build_retrofit(head_name, nms='keep_all'):
    detector_type = type(models.build_with_mmdet_head(head_name)).__name__
    return models.build_with_embedding_head(
        head_name, dict(type='mmdet_diou.Retrofit', detector=detector_type), nms
    )


@pytest.mark.parametrize('head_name', models.EMBEDDING_HEADS)
def test_retrofit_trains_only_embedding_tower(head_name):
    test_cfg_key = 'test_cfg.rcnn' if 'RoI' in head_name else 'test_cfg'
    mmdet_model = models.build_with_mmdet_head(head_name, {f'{test_cfg_key}.nms.type': 'keep_all'})
    models.set_batch_norm_momentum_to_one(mmdet_model)
    models.run_train_step(mmdet_model)
    model = build_retrofit(head_name)
    model.load_state_dict(mmdet_model.state_dict(), strict=False)
    initial_state = {key: value.clone() for key, value in model.state_dict().items()}

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5)
    assert models.run_train_step(model).keys() == {'loss', 'loss_embedding'}
    optimizer.step()
    state = model.state_dict()
    changed_keys = [key for key, value in state.items() if not value.equal(initial_state[key])]
    assert changed_keys and all('_head.embedding.' in key for key in changed_keys)
    for actual, expected in zip(models.run_prediction(model), models.run_prediction(mmdet_model)):
        assert len(actual) > 0
        assert all(actual[key].equal(expected[key]) for key in ('bboxes', 'scores', 'labels'))


def test_retrofit_rejects_untrained_detector():
    with pytest.raises(ValueError, match='set load_from'):
        models.run_train_step(build_retrofit('RetinaHead'))


def test_retrofit_requires_embedding_head():
    with pytest.raises(ValueError, match='needs a FeatureNMS head'):
        models.build_detector(
            models.RETINANET, dict(type='mmdet_diou.Retrofit', detector='RetinaNet')
        )


@pytest.mark.parametrize('head_name', ['RetinaHead', 'StandardRoIHead'])
def test_retrofit_survives_torch_save_and_deepcopy(head_name, tmp_path):
    model = build_retrofit(head_name, 'feature_nms')
    model.load_state_dict(model.state_dict())
    models.run_train_step(model)
    torch.save(model, tmp_path / 'model.pt')
    expected = models.run_prediction(model)[0]
    for restored in torch.load(tmp_path / 'model.pt', weights_only=False), copy.deepcopy(model):
        assert type(restored) is type(model)
        assert models.run_prediction(restored)[0].embeddings.equal(expected.embeddings)
        assert models.run_train_step(restored).keys() == {'loss', 'loss_embedding'}
        assert models.get_output_head(restored).embedding.training
        assert not restored.backbone.training
