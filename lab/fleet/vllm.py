"""Real vLLM as a replica: the command line that a scenario's engine options come to."""

from lab.errors import LabError
from lab.fleet.processes import HOST, program
from lab.scenario.schema import Engine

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
