"""The error that a command reports to its user."""

from enum import Enum


class Reason(str, Enum):
    """The category of a ``UsageError``, so that callers need not parse its message."""

    INVALID_ARGUMENT = 'invalid_argument'
    UNREADABLE_CONFIG = 'unreadable_config'
    INVALID_CHECKPOINT = 'invalid_checkpoint'
    INVALID_DATASET = 'invalid_dataset'
    NO_DETECTOR = 'no_detector'
    UNKNOWN_TYPE = 'unknown_type'
    UNSUPPORTED_DETECTOR = 'unsupported_detector'
    NO_BOX_LOSS = 'no_box_loss'
    UNSUPPORTED_BOX_LOSS = 'unsupported_box_loss'
    NO_NMS = 'no_nms'
    FIXED_NMS = 'fixed_nms'
    NO_EMBEDDING_HEAD = 'no_embedding_head'
    FROZEN_DETECTOR = 'frozen_detector'
    INVALID_OUTPUT = 'invalid_output'


class UsageError(Exception):
    """An invalid or unsupported input. The command prints the message and exits with status 2.

    Args:
        reason: The category of the error.
        message: One line that names the offending argument or config key, and its value.
    """

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message
