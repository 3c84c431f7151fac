"""Every FeatureNMS head on a GPU, as ``--amp`` runs it."""

import pytest
import torch
from mmengine.logging import MessageHub
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import AmpOptimWrapper

from tests.utils import models

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')
CIOU_OVERRIDES = {
    'bbox_head.loss_bbox.type': 'mmdet_diou.CIoULoss',
    'bbox_head.reg_decoded_bbox': True,
}


def make_batch():
    return dict(
        inputs=list(models.make_images()),
        data_samples=[models.make_data_sample(), models.make_data_sample([])],
    )


@pytest.mark.parametrize('head_name', models.EMBEDDING_HEADS)
def test_embedding_head_trains_and_predicts_with_amp(head_name):
    model = models.build_with_embedding_head(
        head_name, CIOU_OVERRIDES if 'Retina' in head_name else {}
    )
    model = revert_sync_batchnorm(model).cuda().train()
    MessageHub.get_current_instance().update_info('iter', 0)  # YOLOX's preprocessor reads it
    tower = models.get_output_head(model).embedding
    initial_parameters = torch.nn.utils.parameters_to_vector(tower.parameters())
    optimizer = AmpOptimWrapper(optimizer=torch.optim.SGD(model.parameters(), 1e-4), loss_scale=8.0)
    assert model.train_step(make_batch(), optimizer)['loss_embedding'] > 0
    update = torch.nn.utils.parameters_to_vector(tower.parameters()) - initial_parameters
    assert update.isfinite().all() and update.any()

    with torch.no_grad(), torch.autocast('cuda'):
        pred_instances = model.eval().test_step(make_batch())[0].pred_instances
    assert len(pred_instances) > 0 and pred_instances.bboxes.is_cuda
    norms = pred_instances.embeddings.norm(dim=1).cpu()
    torch.testing.assert_close(norms, torch.ones(len(pred_instances)))
