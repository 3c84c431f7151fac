"""One of the two ranks of test_distributed.py.

Usage: python -m tests.utils.ddp_worker RANK OUTPUT_DIRECTORY
"""

import sys
from datetime import timedelta

import torch
from mmengine.dataset import DefaultSampler
from mmengine.logging import MessageHub
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.optim import OptimWrapper

from mmdet_diou import CrowdMetric
from mmdet_diou.engine import Lamb
from tests.utils import models

NUM_IMAGES = 5  # odd, so that the sampler repeats one


def build_models():
    for name in models.EMBEDDING_HEADS:
        yield name, models.build_with_embedding_head(name)
    weighting_overrides = {
        'bbox_head.loss_weighting.type': 'mmdet_diou.UncertaintyWeighting',
        'bbox_head.loss_bbox.type': 'mmdet_diou.CIoULoss',
        'bbox_head.reg_decoded_bbox': True,
    }
    yield 'loss_weighting', models.build_with_embedding_head('RetinaSepBNHead', weighting_overrides)
    retrofit_overrides = dict(type='mmdet_diou.Retrofit', detector='RetinaNet')
    model = models.build_with_embedding_head('RetinaHead', retrofit_overrides)
    model.load_state_dict(models.build_with_mmdet_head('RetinaHead').state_dict(), strict=False)
    yield 'retrofit', model


def compute_parameter_update(model, rank):
    """Train for two steps, and return the change in the parameters that this package adds."""
    model = revert_sync_batchnorm(model)  # RTMDet defaults to SyncBN, which needs a GPU
    ddp_model = MMDistributedDataParallel(module=model.train(), broadcast_buffers=False)
    optimizer = OptimWrapper(Lamb(model.parameters(), lr=0.01))
    initial_parameters = flatten_plugin_parameters(model)
    # DDP reports a parameter without a gradient only at the start of the next step.
    for _ in range(2):
        samples = [models.make_data_sample([] if rank else models.GT_BOXES) for _ in range(2)]
        batch = dict(inputs=list(models.make_images()), data_samples=samples)
        ddp_model.train_step(batch, optimizer)
    return flatten_plugin_parameters(model) - initial_parameters


def flatten_plugin_parameters(model):
    parameters = (
        parameter
        for name, parameter in model.named_parameters()
        if '.embedding.' in name or 'weighting' in name
    )
    return torch.nn.utils.parameters_to_vector(parameters).detach()


def evaluate_images(image_ids):
    metric = CrowdMetric()
    for image_id in image_ids:
        pred_instances = dict(
            bboxes=torch.tensor([[0.0, 0, 10, 10 + 3 * image_id], [50, 50, 60, 60]]),
            scores=torch.tensor([0.5, image_id / 5]),
            labels=torch.zeros(2),
        )
        instances = [dict(bbox=[0, 0, 10, 10], bbox_label=0)]
        sample = dict(img_id=image_id, instances=instances, pred_instances=pred_instances)
        metric.process({}, [sample])
    return metric.evaluate(NUM_IMAGES)


if __name__ == '__main__':
    rank = int(sys.argv[1])
    output_directory = sys.argv[2]
    torch.distributed.init_process_group(
        'gloo', f'file://{output_directory}/store', timedelta(minutes=2), 2, rank
    )
    MessageHub.get_current_instance().update_info('iter', 0)  # YOLOX's preprocessor reads it
    updates = {name: compute_parameter_update(model, rank) for name, model in build_models()}
    metrics = evaluate_images(DefaultSampler(range(NUM_IMAGES), shuffle=False))
    torch.save((updates, metrics), f'{output_directory}/{rank}.pth')
