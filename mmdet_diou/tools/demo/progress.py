"""A hook that shows training progress in the terminal."""

from __future__ import annotations

from mmengine.hooks import Hook
from mmengine.hooks.hook import DATA_BATCH
from mmengine.runner import Runner
from rich.progress import Progress
from torch import Tensor


class ProgressHook(Hook):
    """Show the iteration count and the loss in a progress bar.

    Args:
        progress: The progress display to add the bar to.
    """

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.task_id = progress.add_task('Training', total=None)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: DATA_BATCH, outputs: dict[str, Tensor]
    ) -> None:
        """Advance the bar.

        Args:
            runner: The runner that is training.
            batch_idx: The index of the batch. Not used.
            data_batch: The batch. Not used.
            outputs: The losses of this iteration, with their total under ``'loss'``.
        """
        completed = runner.iter + 1
        total = runner.max_iters
        description = f'Training: step {completed} of {total}, loss {outputs["loss"].item():.2f}'
        self.progress.update(
            self.task_id, description=description, completed=completed, total=total
        )
        # Rich draws no live bar in a file or a pipe, so print a line at every tenth of the run.
        if not self.progress.console.is_terminal and completed % max(total // 10, 1) == 0:
            self.progress.console.print(description)
