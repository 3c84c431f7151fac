"""Gives the test loop of an untrained model a known result."""

import json

import torch
from mmengine.structures import InstanceData


def load_coco_instances(annotation_file):
    """Map each image id of a COCO file to its ``instances``, without using a dataset class."""
    content = json.loads(annotation_file.read_bytes())
    category_ids = [category['id'] for category in content['categories']]
    instances_by_image_id = {image['id']: [] for image in content['images']}
    for annotation in content['annotations']:
        x, y, width, height = annotation['bbox']
        instance = dict(
            bbox=[x, y, x + width, y + height],
            bbox_label=category_ids.index(annotation['category_id']),
            ignore_flag=annotation['iscrowd'],
        )
        instances_by_image_id[annotation['image_id']].append(instance)
    return instances_by_image_id


def run_test_loop_with_ground_truth(runner, instances_by_image_id):
    """Run the test loop, with the ground truth ranked above the model's predictions.

    The predictions then cannot lower an AP, so each AP is 1 if the config's evaluator has the same
    boxes and labels, in the same coordinates.

    Args:
        runner: A ``Runner`` with a test loop.
        instances_by_image_id: The ``instances`` of each image, in the format of a dataset's data
            info and in the coordinates of the original image.

    Returns:
        The metrics, and the model's predictions for each image.
    """
    original_test_step = runner.model.test_step
    predictions = []

    def run_test_step(batch):
        samples = original_test_step(batch)
        for sample in samples:
            pred_instances = sample.pred_instances
            predictions.append(pred_instances)
            instances = [
                instance
                for instance in instances_by_image_id[sample.img_id]
                if not instance['ignore_flag']
            ]
            gt_fields = dict(
                bboxes=torch.tensor([instance['bbox'] for instance in instances]).view(-1, 4),
                labels=torch.tensor([instance['bbox_label'] for instance in instances]),
                scores=torch.full((len(instances),), 2.0),
            )
            sample.pred_instances = InstanceData(
                **{
                    name: torch.cat([values.to(pred_instances[name]), pred_instances[name]])
                    for name, values in gt_fields.items()
                }
            )
        return samples

    runner.model.test_step = run_test_step
    return runner.test(), predictions
