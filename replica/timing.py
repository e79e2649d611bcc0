"""The timing model: how long a GPU engine would take over a step. No clock, no I/O."""

from dataclasses import dataclass

from replica.sequence import Plan


@dataclass(frozen=True, slots=True)
class Timing:
    step_ms: float
    decode_ms: float  # for each decoding sequence
    prefill_rate: float  # tokens a second; 0 makes prefill free
    context_ns: float = 0.0  # for each token so far of the decoding sequences

    def duration(self, plan: Plan) -> float:
        """In seconds."""
        contexts = [chunk.start + 1 for chunk in plan if chunk.decodes]
        prefill = sum([chunk.end - chunk.start for chunk in plan if not chunk.decodes])
        return (
            (self.step_ms + self.decode_ms * len(contexts)) / 1e3
            + self.context_ns * sum(contexts) / 1e9
            + (prefill / self.prefill_rate if self.prefill_rate else 0.0)
        )
