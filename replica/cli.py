"""`tidegate-replica`: reads the options and puts one engine together."""

import logging
from dataclasses import replace
from enum import StrEnum
from importlib.util import find_spec
from typing import Annotated

import typer
import uvloop
from typer import Option

from replica.api import Api
from replica.blocks import BlockPool
from replica.engine import Engine, Runner, Shedding
from replica.errors import StartupError
from replica.faults import Faults
from replica.metrics import Detail
from replica.presets import PRESETS, REAL
from replica.scheduler import Policy, Scheduler
from replica.server import serve
from replica.sim import SimRunner
lazy from replica.model.runner import load  # imports torch, which takes seconds

EXTRA = ("torch", "numpy", "safetensors", "tokenizers", "huggingface_hub", "jinja2")


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def replica(
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")],
    host: Annotated[str, Option(help="Address to listen on.")] = "127.0.0.1",
    model: Annotated[
        str, Option(help="tinygpt, sim, sim-gpu, a Hugging Face id or a folder.")
    ] = "tinygpt",
    served_model_name: Annotated[
        str | None, Option(help="The only name that requests may use.")
    ] = None,
    api_key: Annotated[str | None, Option(help="Bearer token that /v1 requires.")] = None,
    device: Annotated[Device, Option(help="Where a real model runs.")] = Device.CPU,
    threads: Annotated[int, Option(min=1, help="CPU threads for a real model.")] = 1,
    kv_blocks: Annotated[int | None, Option(min=1, help="Size of the KV cache.")] = None,
    block_size: Annotated[int, Option(min=1, help="Tokens in a KV block.")] = 16,
    prefix_cache: Annotated[bool, Option(help="Reuse the KV of shared prefixes.")] = True,
    max_seqs: Annotated[int | None, Option(min=1, help="Sequences in one step.")] = None,
    max_step_tokens: Annotated[int | None, Option(min=1, help="Tokens in one step.")] = None,
    max_context: Annotated[int | None, Option(min=2, help="Tokens in one sequence.")] = None,
    scheduling_policy: Annotated[
        Policy, Option(help="priority: by the body's `priority`, lower first.")
    ] = Policy.FCFS,
    shed_waiting: Annotated[int | None, Option(min=1, help="503 at so many waiting.")] = None,
    shed_kv: Annotated[float | None, Option(min=0, max=1, help="503 at this KV use.")] = None,
    abort_on_disconnect: Annotated[bool, Option(help="Stop when the client leaves.")] = True,
    drain_seconds: Annotated[float, Option(min=0, help="Time to finish after SIGTERM.")] = 30,
    metrics: Annotated[Detail, Option(help="Which gauges /metrics shows.")] = Detail.FULL,
    step_ms: Annotated[float | None, Option(min=0, help="sim: fixed cost of a step.")] = None,
    decode_ms: Annotated[
        float | None, Option(min=0, help="sim: cost of each decoding sequence.")
    ] = None,
    context_ns: Annotated[
        float | None, Option(min=0, help="sim: cost of each token of those sequences.")
    ] = None,
    prefill_rate: Annotated[
        float | None, Option(min=0, help="sim: prompt tokens a second; 0 for no delay.")
    ] = None,
    tokens_per_step: Annotated[
        int, Option(min=1, help="sim: tokens that a decoding sequence gains in a step.")
    ] = 1,
    speedup: Annotated[
        float, Option(min=0.001, help="sim: run this many times faster than the clock.")
    ] = 1,
) -> None:
    """Serve one model over OpenAI's chat and completions API.

    Sizes and costs that are left out take the model's defaults.
    """
    logging.basicConfig(format="tidegate-replica: %(message)s")
    logging.getLogger("replica").setLevel(logging.INFO)
    preset = PRESETS.get(model)
    size = preset.size if preset else REAL
    blocks = kv_blocks or -(-size.kv_tokens // block_size)
    pool = BlockPool(blocks, block_size, prefix_cache=prefix_cache)
    scheduler = Scheduler(
        pool,
        max_seqs or size.max_seqs,
        max_step_tokens or size.max_step_tokens,
        tokens_per_step if preset else 1,
        scheduling_policy,
    )
    try:
        runner: Runner
        if preset:
            costs = _given(
                step_ms=step_ms,
                decode_ms=decode_ms,
                context_ns=context_ns,
                prefill_rate=prefill_rate,
            )
            context = max_context or min(preset.context, pool.capacity_tokens)
            runner = SimRunner(replace(preset.timing, **costs), context, speedup)
        else:
            runner = _real_runner(model, pool, max_context, device, threads)
        if runner.context > pool.capacity_tokens:
            raise StartupError(
                f"one request of {runner.context} tokens does not fit a KV cache of "
                f"{pool.capacity_tokens}: raise --kv-blocks or lower --max-context"
            )
        engine = Engine(scheduler, runner, Shedding(shed_waiting, shed_kv))
        web_app = Api(
            engine,
            served_model_name or model,
            metrics,
            api_key,
            abort_on_disconnect,
            any_model=served_model_name is None,
        ).app()
        if isinstance(runner, SimRunner):
            Faults(engine, runner).install(web_app)
        uvloop.run(serve(web_app, engine, host, port, drain_seconds))
    except StartupError as error:
        raise SystemExit(f"tidegate-replica: {error}") from None


def _given(**options: float | None) -> dict[str, float]:
    return {name: value for name, value in options.items() if value is not None}


def _real_runner(
    model: str, pool: BlockPool, max_context: int | None, device: Device, threads: int
) -> Runner:
    if missing := [package for package in EXTRA if not find_spec(package)]:
        raise StartupError(
            f"--model {model} needs {missing[0]}: install the extra with "
            "`pip install 'tidegate[replica]'`, or use --model sim"
        )
    return load(model, pool, max_context, device.value, threads)


def main() -> None:
    app(prog_name="tidegate-replica")
