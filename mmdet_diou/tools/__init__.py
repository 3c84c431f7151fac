"""The subcommands of ``mmdet-diou``."""
