"""What a tenant's clients do when an attempt fails, learned by watching them."""

from gateway.policy.averages import Average

SDK_ATTEMPTS = 3  # the official SDKs retry twice unless told otherwise
MAX_ATTEMPTS = 10
ABSENCES = 5  # orphans in a row that nobody came back for


class Habits:
    def __init__(self) -> None:
        self._gave_up_after = Average(8)
        self._most_seen = 1
        self._absences = 0

    def attempts_left(self, number: int, *, sdk: bool) -> int:
        """After attempt `number`, counted from 1. This orders work and never cancels it."""
        expected = SDK_ATTEMPTS if sdk else 1
        if self._gave_up_after.count:
            expected = round(self._gave_up_after.mean)
        return max(max(expected, self._most_seen) - number, 0)

    @property
    def come_back(self) -> bool:
        """Whether it pays to keep a call running after its client has gone."""
        return self._absences < ABSENCES

    def returned(self, number: int) -> None:
        self._absences = 0
        self._most_seen = max(self._most_seen, min(number, MAX_ATTEMPTS))

    def gave_up(self, number: int) -> None:
        self._absences += 1
        self._gave_up_after.add(min(number, MAX_ATTEMPTS))
        if not self.come_back:
            self._most_seen = 1
