"""Real vLLM as a replica: the command line that a scenario's engine options come to."""

import os

from lab.errors import LabError
from lab.fleet.processes import HOST, program
from lab.scenario.schema import Engine

_CORES = "VLLM_CPU_OMP_THREADS_BIND"
_FLAGS = frozendict(
    kv_blocks="num-gpu-blocks-override",
    block_size="block-size",
    max_seqs="max-num-seqs",
    max_step_tokens="max-num-batched-tokens",
    max_context="max-model-len",
    scheduling_policy="scheduling-policy",
)


def command(engine: Engine) -> list[str]:
    if (vllm := program("vllm")) is None:
        raise LabError("vllm is not on PATH. In a checkout, `make engines` installs a CPU build")
    options = {flag: getattr(engine, key) for key, flag in _FLAGS.items()}
    flags = [f"--{flag}={value}" for flag, value in options.items() if value is not None]
    flags += [] if engine.prefix_cache else ["--no-enable-prefix-caching"]
    return [vllm, "serve", engine.model, f"--host={HOST}", *flags, *engine.args]


def environment(index: int) -> dict[str, str]:
    """On a CPU, each replica gets a core of its own while there are enough, unless told."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]
    return {_CORES: os.environ.get(_CORES, str(cores[index % len(cores)]))}
