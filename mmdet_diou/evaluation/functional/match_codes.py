"""The results of matching a detection, other than the index of its ground-truth box."""

FALSE_POSITIVE = -1
IGNORED = -2  # neither a true nor a false positive
