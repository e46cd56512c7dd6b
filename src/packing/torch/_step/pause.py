"""`Pause`: stops trying something that failed, but not for good.

A wrong prediction or a useless regrouping wastes a pass. If that keeps happening we stop trying for
a few steps, and then try again, since a loss may change its ways during a run.
"""

from dataclasses import dataclass

_LONGEST = 64  # steps


@dataclass
class Pause:
    """One failure is often a single odd batch. Each further one in a row doubles the pause."""

    _steps_left: int = 0
    _next_length: int = 0
    _outcomes: tuple[bool, ...] = ()

    @property
    def is_on(self) -> bool:
        return self._steps_left > 0

    def note(self, has_failed: bool) -> None:
        self._outcomes += (has_failed,)

    def end_step(self) -> None:
        if any(self._outcomes):
            self._steps_left = self._next_length
            self._next_length = min(max(2 * self._next_length, 2), _LONGEST)
        elif self._outcomes:
            self._next_length = 0
        else:
            self._steps_left = max(self._steps_left - 1, 0)
        self._outcomes = ()
