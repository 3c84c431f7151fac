"""The ``mmdet-diou compare`` subcommand."""
