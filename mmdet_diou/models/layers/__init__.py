"""The building blocks of the FeatureNMS heads."""

from .embedding_branch import EmbeddingBranch
from .embedding_towers import EmbeddingTower, RoIEmbeddingTower

__all__ = ['EmbeddingBranch', 'EmbeddingTower', 'RoIEmbeddingTower']
