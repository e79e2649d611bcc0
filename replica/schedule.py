"""When the timing model's steps end on the wall clock. The time is passed in.

Steps end on a schedule rather than after a sleep each, so a late wake-up is made up by the steps
that follow and capacity does not depend on how busy the CPU is. Delay that can no longer be made up
is counted as slip.
"""

MAX_CATCH_UP = 1.0  # seconds; a process stopped for longer must not resume as an instant engine
TIMER_JITTER = 0.005  # seconds; the last step before a pause may end this late without it counting


class Schedule:
    def __init__(self) -> None:
        self.slip = 0.0  # seconds
        self._due = 0.0
        self._idle_since = 0.0

    def begin(self, duration: float, arrived: float, now: float) -> float:
        """When a step ends. It began when the last one was due, or else when its work arrived."""
        began = max(self._due, arrived, now - MAX_CATCH_UP)
        idle = max(0.0, arrived - self._idle_since)
        self.slip += began - self._due - idle
        self._due = began + duration
        return self._due

    def end(self, now: float) -> None:
        self._idle_since = max(self._due, now - TIMER_JITTER)

    def resume(self, now: float) -> None:
        """Go on after a deliberate stop, which is neither made up nor counted."""
        self._due = now
