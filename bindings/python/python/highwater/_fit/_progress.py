"""Watching a job's steps, and ending its recording once its peak has settled."""

import atexit
import time
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

import torch

from .. import _native, _record
from . import note, results

# The peak has settled if it has not risen by this share for that many steps, or for that many operators.
_RISE = 0.001
_PATIENCE_STEPS, _VARIED_PATIENCE_STEPS, _PATIENCE_OPERATORS = 30, 100, 1_000_000
# Steps that take a great many operators are still given this many.
_LEAST_PATIENCE_STEPS = 3
_MOST_STEPS = 1000
# Steps that take few are given this many operators, which cost a few seconds and may reach the job's next stage.
_LEAST_PATIENCE_OPERATORS = 100_000
# Neither that nor an optimizer's first step is waited for any longer, since steps may be slow for other reasons.
_MOST_WAITING_SECONDS = 20
# The share of the optimizers' weights which is worth a mention if it has not been trained.
_UNTRAINED = 0.1
# Steps differ if they allocate more or less by this share. The first ones always do.
_VARIATION, _FIRST_STEPS = 0.01, 2
# By then `fit` has ended the job, unless it has other processes that have yet to settle.
_PAUSE_SECONDS = 0.5


class _Progress:
    def __init__(self, wanted_steps: int | None) -> None:
        self.wanted_steps, self.is_over = wanted_steps, False
        self.steps = self.operators = 0
        self.peak = self.steps_at_rise = self.operators_at_rise = 0
        # The last time at which the steps had not yet been calm for long enough.
        self.unsettled_at = time.monotonic()
        # All that had been allocated by the last step, and the least and the most that a step has.
        self.allocated = 0
        self.sizes: set[int] = set()
        self.optimizers: WeakSet[Any] = WeakSet()
        self.stepped: WeakSet[Any] = WeakSet()
        self.has_yet_to_train = self.has_evaluated = self.is_evaluating = self.was_last_set_to_evaluate = False

    def is_varied(self) -> bool:
        return bool(self.sizes) and min(self.sizes) < (1 - _VARIATION) * max(self.sizes)

    def step(self, optimizer: object, number: int | None) -> None:
        self.stepped.add(optimizer)
        if not number or self.is_over or not torch.cuda.is_initialized():
            return
        stats = torch._C._cuda_memoryStats(torch.cuda.current_device())
        before, self.allocated, self.steps = self.allocated, stats["requested_bytes"]["all"]["allocated"], number
        if number > _FIRST_STEPS and not self.is_evaluating and self.allocated > before:
            sizes = self.sizes | {self.allocated - before}
            self.sizes = {min(sizes), max(sizes)}
        self.is_evaluating = False
        note(steps=number, is_varied=self.is_varied())
        self.judge()

    def set_mode(self, is_training: bool) -> None:
        self.was_last_set_to_evaluate = not is_training
        self.is_evaluating |= not is_training
        if not is_training and self.steps > 0 and not self.has_evaluated and not self.is_over:
            self.has_evaluated = True
            note(has_evaluated=True)

    def work(self, operators: int) -> None:
        self.operators += operators
        self.judge()

    def add(self, optimizer: object) -> None:
        """A long evaluation may come before its first step, and a made-up value may keep the job from taking any."""
        if not self.optimizers and self.steps == 0:
            self.has_yet_to_train = True
            note(has_optimizer=True)
        self.optimizers.add(optimizer)

    def is_idle(self, optimizer: Any) -> bool:  # noqa: ANN401
        """A step that is compiled is not seen, but leaves its state."""
        return optimizer not in self.stepped and not getattr(optimizer, "state", None)

    def weights(self) -> Iterator[tuple[Any, torch.Tensor]]:
        return ((it, weight) for it in list(self.optimizers) for group in it.param_groups for weight in group["params"])

    def look_for_training(self, *dying: object) -> None:
        if self.has_yet_to_train and (self.steps > 0 or not all(map(self.is_idle, [*self.optimizers, *dying]))):
            self.has_yet_to_train = False
            note(has_trained=True)

    def end(self) -> None:
        self.look_for_training()
        if self.has_yet_to_train and self.was_last_set_to_evaluate and all(it.grad is None for _, it in self.weights()):
            note(only_evaluates=True)

    def judge(self) -> None:
        self.look_for_training()
        peak = sum(sum(_native.record_card_peaks(index)) for index in range(torch.cuda.device_count()))
        if peak > (1 + _RISE) * self.peak:
            self.peak, self.steps_at_rise, self.operators_at_rise = peak, self.steps, self.operators
        calm_steps, calm_operators = self.steps - self.steps_at_rise, self.operators - self.operators_at_rise
        # Steps may be long, or a loop that never ends may come after the last.
        patience = _PATIENCE_OPERATORS * (1 if self.steps == 0 else max(1, _LEAST_PATIENCE_STEPS - calm_steps))
        is_calm = calm_steps >= (_VARIED_PATIENCE_STEPS if self.is_varied() else _PATIENCE_STEPS)
        # One optimizer may wait for another, as a GAN's does.
        has_waited = calm_operators >= _LEAST_PATIENCE_OPERATORS and not any(map(self.is_idle, self.optimizers))
        self.unsettled_at = self.unsettled_at if is_calm else time.monotonic()
        has_waited |= time.monotonic() - self.unsettled_at > _MOST_WAITING_SECONDS
        if self.wanted_steps is not None:
            if self.steps >= self.wanted_steps:
                self.stop("asked")
        elif (is_calm and has_waited) or (calm_operators >= patience and not self.has_yet_to_train):
            self.stop("settled")
        elif self.steps >= _MOST_STEPS:
            self.stop("settled" if is_calm else "rising")

    def stop(self, why: str) -> None:
        if not self.is_over:
            self.is_over = True
            _native.record_finish(True)
            sizes = [
                (weight.numel() * weight.itemsize, self.is_idle(it) or not weight.requires_grad)
                for it, weight in self.weights()
            ]
            untrained = sum(size for size, is_untrained in sizes if is_untrained)
            note(stop=why, untrained_bytes=untrained if untrained > _UNTRAINED * sum(size for size, _ in sizes) else 0)
            (results() / "stopped").touch()
            time.sleep(_PAUSE_SECONDS)


def start(wanted_steps: int | None) -> Callable[[int], None]:
    """Returns what is to be told, now and then, how many more operators have run."""
    progress, train = _Progress(wanted_steps), torch.nn.Module.train
    set_mode, add = _native.Uncompiled(progress.set_mode), torch.optim.Optimizer.add_param_group

    def train_or_evaluate(self: Any, mode: bool = True) -> object:  # noqa: ANN401
        if not torch.compiler.is_compiling():
            set_mode(bool(mode))
        return train(self, mode)

    def add_and_note(self: Any, param_group: object) -> None:  # noqa: ANN401
        progress.add(self)
        add(self, param_group)

    torch.nn.Module.train, torch.optim.Optimizer.add_param_group = train_or_evaluate, add_and_note
    torch.optim.Optimizer.__del__ = lambda self: progress.look_for_training(self)
    atexit.register(progress.end)
    _record.step_observers.append(_native.Uncompiled(progress.step))
    return progress.work
