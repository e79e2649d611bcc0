"""`tidegate-lab engine`: TinyGPT's output tokens a second on one core, beside two other engines.

All three run the same weights in float32, and the time includes the prompts. Only the replica pays
for HTTP and for text: the others are handed token ids. Each runs an uncounted batch first.
"""

import secrets
import sys
from collections.abc import Awaitable, Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from time import monotonic

import msgspec
from rich.console import Console

from lab.bench.figures import Figures, Findings, in_turn
from lab.bench.rig import Rig, cores, fresh_rig, program
from lab.errors import LabError
from lab.fleet.processes import program as find_program
from lab.fleet.replicas import MODEL, start_replicas
from lab.tasks import together

PROMPT, OUTPUT = 128, 64
BATCHES = (1, 8, 32)
_LLAMA = "llama-batched-bench"
# transformers does not accept this environment's tokenizers. `make test` makes it one of its own.
TRANSFORMERS_PYTHON = Path(sys.prefix).resolve().parent / ".engines/transformers/bin/python"

type Engine = Callable[[Sequence[int]], Awaitable[list[float]]]  # seconds, by batch size


class _Line(msgspec.Struct):
    """As llama.cpp prints it."""

    output: int = msgspec.field(name="tg")
    seconds: float = msgspec.field(name="t")


async def _replica(rig: Rig, largest: int) -> Engine:
    blocks = max(128, largest * (PROMPT + OUTPUT) // 16)
    options = ["--no-prefix-cache", f"--max-seqs={largest}", f"--kv-blocks={2 * blocks}"]
    [replica] = await start_replicas(rig.measured, [options])

    async def call() -> None:
        prompt = secrets.token_hex(PROMPT // 2)
        body = {"model": MODEL, "prompt": prompt, "max_tokens": OUTPUT, "temperature": 0}
        async with rig.http.post(f"{replica.url}/v1/completions", json=body) as reply:
            usage = (await reply.json()).get("usage", {})
        if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (PROMPT, OUTPUT):
            raise replica.child.failure(f"answered {reply.status}, with the usage {usage}")

    async def timed(batch: int) -> float:
        began = monotonic()
        await together(call() for _ in range(batch))
        return monotonic() - began

    async def run(batches: Sequence[int]) -> list[float]:
        return [await timed(batch) for batch in batches]

    return run


async def _transformers(rig: Rig, largest: int) -> Engine:
    _, *arguments = program("generate", PROMPT, OUTPUT)
    argv = [str(TRANSFORMERS_PYTHON), *arguments]
    return lambda batches: _reported(rig, "transformers", [*argv, *map(str, batches)])


async def _llama(rig: Rig, largest: int) -> Engine:
    weights = rig.measured.folder / "tinygpt.gguf"
    await rig.measured.output("gguf", program("to_gguf", weights))
    argv = [find_program(_LLAMA) or _LLAMA, "-m", str(weights), "-t", "1"]
    argv += ["--output-format", "jsonl"]
    argv += ["-c", str(largest * 256), "-npp", str(PROMPT), "-ntg", str(OUTPUT), "-npl"]
    return lambda batches: _reported(rig, "llama.cpp", [*argv, ",".join(map(str, batches))])


async def _reported(rig: Rig, name: str, argv: list[str]) -> list[float]:
    printed = (await rig.measured.output(name, argv)).splitlines()
    lines = [msgspec.json.decode(line, type=_Line) for line in printed if line.startswith("{")]
    if {line.output for line in lines} != {OUTPUT}:
        raise LabError(f"{name} did not generate {OUTPUT} tokens: see its log")
    return [line.seconds for line in lines]


_STARTERS = {"replica": _replica, "transformers": _transformers, "llama.cpp": _llama}
ARMS = tuple(_STARTERS)


def _lacks(arm: str) -> str | None:
    if arm == "llama.cpp" and not find_program(_LLAMA):
        return f"{_LLAMA} is not on PATH"
    if arm == "transformers" and not TRANSFORMERS_PYTHON.exists():
        return f"there is no {TRANSFORMERS_PYTHON}, which `make test` installs"
    package = "gguf" if arm == "llama.cpp" else "torch"
    return None if find_spec(package) else f"the package {package} is not installed"


async def engine(
    arms: Sequence[str], batches: Sequence[int], rounds: int, folder: Path, console: Console
) -> Findings:
    figures = Figures("Output tokens a second", "engine", ARMS[1:])
    findings = Findings(
        f"TinyGPT in float32 on core {cores()[0]}, {PROMPT} tokens in and {OUTPUT} out. "
        f"Medians and ranges of {rounds} interleaved samples.",
        [figures],
        [f"Skipped {arm}: {lack}." for arm in arms if (lack := _lacks(arm))],
    )
    async with fresh_rig(folder / "logs") as rig:
        engines = {arm: await _STARTERS[arm](rig, max(batches)) for arm in arms if not _lacks(arm)}
        for arm in in_turn(list(engines), rounds):
            console.print(f"Measuring {arm}")
            _, *times = await engines[arm]([min(batches), *batches])
            for batch, seconds in zip(batches, times, strict=True):
                figures.add(arm, f"batch {batch}", batch * OUTPUT / seconds)
    return findings
