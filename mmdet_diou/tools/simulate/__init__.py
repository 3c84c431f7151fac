"""The ``mmdet-diou simulate`` subcommand."""
