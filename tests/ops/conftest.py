import pytest


@pytest.fixture
def small_block_sizes(backend, monkeypatch):
    """Reduce the tile and chunk sizes, so that small inputs cross their boundaries."""
    sizes = {
        'numba': {},
        'eager': {'eager.TILE_SIZE': 32},
        'triton': {
            'cuda.soft_suppression.MAX_BLOCK_SIZE': 64,
            'cuda.soft_suppression.MIN_BLOCK_SIZE': 32,
            'cuda.sorting.BLOCK_COLUMNS': 64,
            'cuda.sorting.MAX_PAIRWISE_SORT_SIZE': 130,
            'cuda.suppression.TILE_SIZE': 32,
            'cuda.suppression.CHUNK_SIZE': 64,
            'cuda.suppression.MAX_KEPT_PROGRAMS_PER_TILE': 2,
        },
    }[backend]
    for attribute, size in sizes.items():
        monkeypatch.setattr(f'mmdet_diou.ops.backends.{attribute}', size)
