"""Divides the batches of a single process among the ranks, and gathers their predictions."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice, zip_longest

from .image_loader import ImageLoader
from .inference import CandidatePredictor, ImagePrediction
from .rank_group import RankGroup

# The ranks wait for each other after this many batches, which evens out their durations.
_BATCHES_PER_ROUND = 8


def gather_predictions(
    predictor: CandidatePredictor, loader: ImageLoader, ranks: RankGroup
) -> Iterator[ImagePrediction]:
    """Predict this rank's share of the test images. Every rank must exhaust the iterator.

    Args:
        predictor: This rank's detector.
        loader: The test images. On rank 0, it receives the samples that other ranks have loaded.
        ranks: The connected ranks.

    Yields:
        On rank 0, the prediction for every image, in the order of ``loader``. Nothing on others.
    """
    batches = loader.load_batches(loader.batches[ranks.rank :: ranks.world_size])
    round_size = _BATCHES_PER_ROUND if ranks.world_size > 1 else 1
    for _ in range(0, len(loader), round_size * ranks.world_size):
        outputs = [
            [(item, loader.get_sample(item.image_index)) for item in predictor.predict_batch(batch)]
            for batch in islice(batches, round_size)
        ]
        for batch_outputs in chain(*zip_longest(*ranks.gather_values(outputs), fillvalue=())):
            for prediction, sample in batch_outputs:
                loader.add_sample(prediction.image_index, sample)
                yield prediction
