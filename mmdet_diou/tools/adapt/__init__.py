"""The ``mmdet-diou adapt`` subcommand."""
