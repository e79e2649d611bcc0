"""The timing model: how long a GPU engine would take over a step. No clock, no I/O."""

from dataclasses import dataclass

from replica.sequence import Plan


@dataclass(frozen=True)
class Timing:
    """The defaults are of the order of a mid-sized model on one data-centre GPU."""

    step_ms: float = 8.0
    decode_ms: float = 0.3  # for each decoding sequence
    prefill_rate: float = 22_000.0  # tokens a second; 0 makes prefill free

    def duration(self, plan: Plan) -> float:
        """In seconds."""
        decoding = sum(chunk.decodes for chunk in plan)
        prefill = sum(chunk.end - chunk.start for chunk in plan) - decoding
        prefill_seconds = prefill / self.prefill_rate if self.prefill_rate else 0.0
        return (self.step_ms + self.decode_ms * decoding) / 1000 + prefill_seconds
