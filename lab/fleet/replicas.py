"""Replicas as processes: started, killed, made to misbehave, and started again on the same port."""

from collections.abc import Sequence

import aiohttp

from lab.fleet.processes import Child, Processes, free_port, module, url_of
from lab.scenario.schema import Engine
from lab.tasks import together

MODEL = "lab"  # the name under which a drill's replicas serve their model
_TIMING = {"step_ms", "decode_ms", "prefill_rate"}


def arguments(engine: Engine) -> list[str]:
    options = engine.model_dump(exclude=set() if engine.model == "sim" else _TIMING)
    args = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if value is False:
            args.append(f"--no-{flag}")
        elif value is not None and value is not True:
            args.append(f"--{flag}={value}")
    return args


class Replica:
    child: Child

    def __init__(self, processes: Processes, name: str, args: Sequence[str]) -> None:
        self._processes, self._name, self._args = processes, name, args
        self.port = free_port()
        self.url = url_of(self.port)
        self._killed = False

    @property
    def crashed(self) -> bool:
        return not (self.child.alive or self._killed)

    def kill(self) -> None:
        self._killed = True
        self.child.process.kill()

    async def start(self) -> None:
        self._killed = False
        argv = module("replica", "--port", self.port, *self._args)
        self.child = self._processes.start(self._name, argv)
        await self._processes.ready(self.child, f"{self.url}/ready")

    async def fault(self, fault: str, factor: float = 1) -> None:
        order = {"fault": fault, "factor": factor}
        try:
            async with self._processes.http.post(f"{self.url}/sim/fault", json=order) as response:
                response.raise_for_status()
        except aiohttp.ClientError, TimeoutError:
            raise self.child.failure(f"did not take the fault '{fault}'") from None


async def start_replicas(
    processes: Processes, options: Sequence[Sequence[str]], model: str = MODEL
) -> list[Replica]:
    """One replica for each list of command-line options, all ready."""
    replicas = [
        Replica(processes, f"replica-{index}", [*args, f"--served-model-name={model}"])
        for index, args in enumerate(options)
    ]
    await together(replica.start() for replica in replicas)
    return replicas
