"""``mmdet-diou ablate``: trains a detector with each box loss and seed, and compares them."""
