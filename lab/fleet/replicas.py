"""Replicas as processes: started, killed, made to misbehave, and started again on the same port."""

from collections.abc import Sequence

import aiohttp

from lab.fleet import vllm
from lab.fleet.processes import Child, Processes, free_port, module, url_of
from lab.scenario.schema import Engine
from lab.scenario.schema.fleet import TIMING_OPTIONS
from lab.tasks import together

MODEL = "lab"  # the name under which a drill's replicas serve their model
_SMALL = frozendict(kv_blocks=2000, block_size=16, max_seqs=256, max_step_tokens=512)


def with_defaults(engine: Engine) -> Engine:
    """vLLM and the GPU model keep their own sizes. Any other is small, so that drills fill it."""
    if engine.server == "vllm" or engine.model == "sim-gpu":
        return engine
    return engine.model_copy(update={key: getattr(engine, key) or n for key, n in _SMALL.items()})


def _command(engine: Engine, speedup: float) -> list[str]:
    options = with_defaults(engine).model_dump(exclude={"server", "args"}, exclude_none=True)
    if engine.simulated:
        options["speedup"] = speedup
    args = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if value is False:
            args.append(f"--no-{flag}")
        elif value is not True and (engine.simulated or name not in TIMING_OPTIONS):
            args.append(f"--{flag}={value}")
    return module("replica", *args, *engine.args)


class Replica:
    child: Child

    def __init__(self, processes: Processes, name: str, argv: Sequence[str]) -> None:
        self._processes, self._name, self._argv = processes, name, argv
        self.port = free_port()
        self.url = url_of(self.port)
        self._killed = self._faulty = False  # on purpose, by an event

    async def healthy(self) -> bool:
        return await self._processes.get(f"{self.url}/health") is not None

    async def crashed(self) -> bool:
        """vLLM's server outlives its engine by some seconds, so a live process proves nothing."""
        return not (self._killed or (self.child.alive if self._faulty else await self.healthy()))

    def kill(self) -> None:
        self._killed = True
        self.child.kill()

    async def start(self) -> None:
        self._killed = self._faulty = False
        self.child = self._processes.start(self._name, [*self._argv, f"--port={self.port}"])
        await self._processes.ready(self.child, f"{self.url}/health")

    async def fault(self, fault: str, factor: float = 1) -> None:
        self._faulty = fault != "none"
        order = {"fault": fault, "factor": factor}
        try:
            async with self._processes.http.post(f"{self.url}/sim/fault", json=order) as response:
                response.raise_for_status()
        except aiohttp.ClientError, TimeoutError:
            raise self.child.failure(f"did not take the fault '{fault}'") from None


async def start_replicas(
    processes: Processes, options: Sequence[Sequence[str]], model: str = MODEL
) -> list[Replica]:
    """One `tidegate-replica` for each list of command-line options, all ready."""
    return await _start(processes, [module("replica", *args) for args in options], model)


async def start_fleet(
    processes: Processes, engines: Sequence[Engine], speedup: float
) -> list[Replica]:
    commands = [vllm.command(e) if e.server == "vllm" else _command(e, speedup) for e in engines]
    return await _start(processes, commands, MODEL)


async def _start(processes: Processes, commands: Sequence[list[str]], model: str) -> list[Replica]:
    replicas = [
        Replica(processes, f"replica-{index}", [*argv, f"--served-model-name={model}"])
        for index, argv in enumerate(commands)
    ]
    await together(replica.start() for replica in replicas)
    return replicas
