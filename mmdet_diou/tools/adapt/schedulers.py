"""The overrides that fit ``param_scheduler`` into a run of another length."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmdet_diou.tools.config.inspection import get_type_name
from mmdet_diou.tools.config.overrides import Overrides, remove_mmdet_scope
from mmdet_diou.tools.errors import Reason, UsageError

from .timeline import Timeline

_Scheduler = dict[str, Any]

_MAX_WARMUP_FRACTION = 0.1
# A linear or constant scheduler of one step applies its factor, and never removes it.
_MIN_WARMUP_STEPS = 2
_DURATION_KEYS = ('T_max', 'step_size', 'total_steps')


def add_scheduler_overrides(
    overrides: Overrides, timeline: Timeline, by_epoch: bool, iter_count: int | None
) -> None:
    """Rescale each scheduler, and shorten a warmup in iterations to a tenth of the run.

    Args:
        overrides: The overrides to add to.
        timeline: The lengths of the run.
        by_epoch: Whether ``timeline`` counts epochs rather than iterations.
        iter_count: The number of iterations of the new run on one GPU, if it is known.

    Raises:
        UsageError: If a scheduler's steps cannot be related to the length of the run.
    """
    base_value = remove_mmdet_scope(overrides.base_cfg.get('param_scheduler') or [])
    base_schedulers = [dict(base_value)] if isinstance(base_value, Mapping) else list(base_value)
    if not all('type' in scheduler for scheduler in base_schedulers):
        if timeline.length == timeline.base_length:
            return
        raise UsageError(
            Reason.INVALID_ARGUMENT,
            '--epochs cannot rescale a param_scheduler with one entry per optimizer',
        )
    # The new end of each warmup, by its old end, at which another scheduler may begin
    warmup_ends = {item['end']: item['end'] for item in base_schedulers if _is_iter_warmup(item)}
    if iter_count is not None:
        max_end = max(round(iter_count * _MAX_WARMUP_FRACTION), _MIN_WARMUP_STEPS)
        warmup_ends = {end: min(end, max_end) for end in warmup_ends}

    schedulers = []
    for scheduler in base_schedulers:
        if _is_iter_warmup(scheduler):
            schedulers.append(dict(scheduler, end=warmup_ends[scheduler['end']]))
            continue
        counts_epochs = scheduler.get('by_epoch', True)
        if counts_epochs == by_epoch:
            scheduler_timeline = timeline
        else:
            scheduler_timeline = _infer_timeline(scheduler, base_schedulers, timeline, iter_count)
        fixed_points = {} if counts_epochs else warmup_ends
        if scaled := _scale_scheduler(scheduler, scheduler_timeline, fixed_points):
            schedulers.append(scaled)
    if schedulers != base_schedulers:
        overrides.set_value(('param_scheduler',), schedulers)


def _is_iter_warmup(scheduler: _Scheduler) -> bool:
    if scheduler.get('by_epoch', True) or scheduler.get('begin', 0) or 'end' not in scheduler:
        return False
    name = get_type_name(scheduler)
    if name.startswith('Linear'):
        return scheduler.get('start_factor', 1 / 3) < scheduler.get('end_factor', 1)
    if name.startswith('Constant'):
        return scheduler.get('factor', 1 / 3) < 1
    return name.startswith('QuadraticWarmup')


def _infer_timeline(
    scheduler: _Scheduler, schedulers: list[_Scheduler], timeline: Timeline, iter_count: int | None
) -> Timeline:
    """Get the timeline of a scheduler that counts in another unit than the training loop."""
    unchanged = Timeline(1, 1)
    if scheduler.get('by_epoch', True):
        # An iteration-based loop is a single epoch, so such a scheduler never steps.
        if timeline.length == timeline.base_length or not scheduler.get('convert_to_iter_based'):
            return unchanged
    else:
        ends = [
            item.get('end')
            for item in schedulers
            if not item.get('by_epoch', True) and not _is_iter_warmup(item)
        ]
        if iter_count is not None and all(ends):
            return Timeline(max(filter(None, ends)), iter_count)
        if scheduler.keys().isdisjoint({'end', 'milestones', 'periods', *_DURATION_KEYS}):
            return unchanged  # MMEngine ends it with the run
    raise UsageError(
        Reason.INVALID_ARGUMENT,
        f'cannot rescale {scheduler["type"]} in param_scheduler: by_epoch='
        f'{scheduler.get("by_epoch", True)} is not the unit of train_cfg; use the same in both',
    )


def _scale_scheduler(
    scheduler: _Scheduler, timeline: Timeline, fixed_points: Mapping[int, int]
) -> _Scheduler | None:
    """Rescale one scheduler, or return ``None`` if the new run has no room for it."""
    base_begin = scheduler.get('begin', 0)
    begin = fixed_points.get(base_begin, timeline.scale_point(base_begin))
    if timeline.length == timeline.base_length:
        return dict(scheduler, begin=begin) if begin != base_begin else scheduler
    base_end = scheduler.get('end', timeline.base_length)
    end = timeline.scale_point(base_end)
    name = get_type_name(scheduler)
    keeps_factor = (
        name.startswith(('Linear', 'Constant'))
        and scheduler.get('factor') != 1
        and not scheduler.get('convert_to_iter_based')
    )
    if end - begin < (_MIN_WARMUP_STEPS if keeps_factor else 1):
        return None

    span = Timeline(base_end - base_begin, end - begin)
    scaled = dict(scheduler)
    scaled.update(
        {key: point for key, point in dict(begin=begin, end=end).items() if key in scaled}
    )
    for key in _DURATION_KEYS:
        if scheduler.get(key):
            scaled[key] = span.scale_duration(scheduler[key])
    if 'periods' in scheduler:
        scaled['periods'] = list(map(span.scale_duration, scheduler['periods']))
    if 'milestones' in scheduler:  # they count from `begin`
        milestones = set(map(span.scale_point, scheduler['milestones']))
        scaled['milestones'] = sorted(point for point in milestones if point < span.length)
    if name.startswith('Exponential'):
        scaled['gamma'] = scheduler['gamma'] ** (span.base_length / span.length)
    return scaled
