"""Things that happen to the fleet during a drill: faults, and an operator's routine work."""

import asyncio
from contextlib import suppress
from itertools import count, takewhile
from random import Random

from lab.drill.stage import Stage
from lab.drill.watch import Watch
from lab.fleet.replicas import Replica
from lab.scenario.schema import Event
from lab.tasks import together

_STOP_PATIENCE = 60  # seconds from SIGTERM to SIGKILL, as a deployment would allow
_POLL = 0.02
_HEALTH_CHECK = 0.25  # how long a load balancer goes on sending to a gateway that is stopping


class Director:
    """Plays events on a stage. `log` says what happened when, and `missed` what never did."""

    def __init__(self, stage: Stage, watch: Watch, seed: int) -> None:
        self._stage, self._watch, self._seed = stage, watch, seed
        self._locks = {replica: asyncio.Lock() for replica in stage.replicas}
        self._gateways = asyncio.Lock()
        self.curtain = asyncio.Event()  # once set, what has begun is finished and no more begins
        self.log: list[tuple[float, str]] = []
        self.missed: list[str] = []
        self._streams = 0

    def stream_began(self) -> None:
        self._streams += 1

    async def play(self, events: list[Event], duration: float) -> None:
        await together(self._repeat(n, event, duration) for n, event in enumerate(events))

    async def _repeat(self, number: int, event: Event, duration: float) -> None:
        if event.do in ("reload", "restart_gateways") and not self._stage.gateways:
            self.missed.append(f"'{event.do}' was not played, as this arm has no Tidegate")
            return
        rng, clock = Random(f"{self._seed}/{number}"), self._watch.clock
        again = count(event.at + event.every, event.every) if event.every else ()
        for at in (event.at, *takewhile(lambda at: at < duration, again)):
            with suppress(TimeoutError):
                await asyncio.wait_for(self.curtain.wait(), clock.wall(at - clock.now()))
            while self._streams < event.streams and not self.curtain.is_set():
                await asyncio.sleep(_POLL)
            if self.curtain.is_set():
                if self._streams < event.streams:
                    self.missed.append(
                        f"'{event.do}' was not played: only {self._streams} streams began"
                    )
                elif at == event.at:
                    self.missed.append(f"'{event.do}' was due at {at:g} s, after the last call")
                return
            replicas = self._stage.replicas
            chosen = replicas if event.replica is None else [replicas[event.replica]]
            match event.do:
                case "upgrade":
                    for replica in chosen:
                        await self._upgrade(replica)
                case "reload":
                    await self._reload()
                case "restart_gateways":
                    await self._restart_gateways()
                case _:
                    await self._break(rng.choice(chosen), event)

    def _note(self, what: str) -> None:
        self.log.append((self._watch.clock.now(), what))

    async def _break(self, replica: Replica, event: Event) -> None:
        async with self._locks[replica]:
            if not replica.child.alive:
                return
            if event.do == "kill":
                await self._stage.call_up_standby()
                await self._watch.scrape(replica.url)  # its counters die with it
                replica.kill()
            else:
                await replica.fault(event.do, event.factor)
            self._note(event.do)
            if event.lasts is None:
                return
            await self._watch.clock.sleep(event.lasts)
            if event.do == "kill":
                await self._restart(replica)
            else:
                await replica.fault("none")

    async def _restart(self, replica: Replica) -> None:
        await replica.child.stop(_STOP_PATIENCE)
        self._watch.restarted(replica.url)
        await replica.start()

    async def _upgrade(self, replica: Replica) -> None:
        async with self._locks[replica], self._gateways:
            self._note("upgrade")
            await self._stage.tell_gateways("drain", [replica.url])
            await self._watch.scrape(replica.url)
            await self._restart(replica)
            await self._stage.tell_gateways("undrain", [replica.url])

    async def _reload(self) -> None:
        async with self._gateways:
            for gateway in self._stage.gateways:
                gateway.reload()
                self._note("reload")

    async def _restart_gateways(self) -> None:
        in_rotation = self._stage.front_urls
        async with self._gateways:
            for gateway in self._stage.gateways:
                self._note("restart gateway")
                stopping = asyncio.create_task(gateway.child.stop(_STOP_PATIENCE))
                await asyncio.sleep(_HEALTH_CHECK)
                if len(in_rotation) > 1:
                    in_rotation.remove(gateway.url)
                await stopping
                await gateway.start()
                if gateway.url not in in_rotation:
                    in_rotation.append(gateway.url)
