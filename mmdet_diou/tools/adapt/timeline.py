"""Maps the epochs or iterations of a training run to those of a run of another length."""

from __future__ import annotations

from typing import NamedTuple


class Timeline(NamedTuple):
    """The length of a run before and after ``--epochs``, in epochs or in iterations."""

    base_length: int
    length: int

    def scale_point(self, point: float) -> int:
        """Map a point in time. One inside the run stays inside, unless the run has one step."""
        scaled = round(point * self.length / self.base_length)
        if point <= 0 or point >= self.base_length:
            return scaled
        return max(min(scaled, self.length - 1), 1)

    def scale_duration(self, duration: float) -> int:
        """Map a duration, which stays at least one step long."""
        return max(round(duration * self.length / self.base_length), 1)
