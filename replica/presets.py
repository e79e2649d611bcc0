"""The defaults that each `--model` stands for. Tests in virtual time start from the same ones."""

from dataclasses import dataclass

from replica.timing import Timing


@dataclass(frozen=True, slots=True)
class Size:
    kv_tokens: int
    max_seqs: int
    max_step_tokens: int


@dataclass(frozen=True, slots=True)
class Preset:
    """A simulated engine."""

    size: Size
    context: int
    timing: Timing


# A real model's KV is real memory, and past a few dozen sequences a CPU gains no throughput.
REAL = Size(kv_tokens=16_384, max_seqs=32, max_step_tokens=512)

# Of the order of a mid-sized model on one data-centre GPU, with short chats.
SIM = Preset(
    Size(kv_tokens=200_000, max_seqs=256, max_step_tokens=512),
    context=32_768,
    timing=Timing(step_ms=8, decode_ms=0.3, prefill_rate=22_000),
)

# A dense model of 32B weights on two H100s, worked out from its shapes and the data sheet, not
# measured. A step reads the weights once, and the KV of every sequence that decodes.
SIM_GPU = Preset(
    Size(kv_tokens=300_000, max_seqs=256, max_step_tokens=2048),
    context=131_072,
    timing=Timing(step_ms=13, decode_ms=0, prefill_rate=8_000, context_ns=45),
)

PRESETS = frozendict({"sim": SIM, "sim-gpu": SIM_GPU})
