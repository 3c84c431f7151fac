"""The ``mmdet-diou demo`` subcommand."""
