"""How many replicas a pool should have, counting the demand that it refuses."""

import math

WINDOW = 30.0  # seconds: long enough to ride out a burst, short beside an engine's start-up
UTILISATION = 0.8  # to aim for


class Sizing:
    def __init__(self) -> None:
        self.offered = 0
        """Tokens of first attempts since the last sample, whether served or refused."""
        self.started = 0
        self._demand = 0.0
        self._busy = 0.0  # replicas' worth
        self._capacity = (0.0, 0.0)  # tokens started, and replica-seconds, while calls had to wait

    def sample(self, replicas: int, pressure: float, seconds: float) -> None:
        keep = math.exp(-seconds / WINDOW)
        self._demand += (self.offered / seconds - self._demand) * (1 - keep)
        self._busy += (replicas * min(pressure, 1) - self._busy) * (1 - keep)
        if pressure > 1 and replicas:
            tokens, time = self._capacity
            self._capacity = (tokens * keep + self.started, time * keep + replicas * seconds)
        self.offered = self.started = 0

    def desired(self) -> int:
        """Demand over the capacity seen at saturation. Until that has been seen, by pressure."""
        tokens, time = self._capacity
        needed = self._demand * time / tokens if tokens and time > WINDOW / 6 else self._busy
        return max(math.ceil(needed / UTILISATION), 1)
