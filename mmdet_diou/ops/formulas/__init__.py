"""The math of one box pair, written once for every backend."""
