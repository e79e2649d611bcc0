"""The real policies and the real engine scheduler, joined in virtual time."""

import heapq
import itertools
import random
from array import array
from dataclasses import dataclass, field

from gateway.config.schema import Policy
from gateway.policy.estimates import Demand
from gateway.policy.load import Load
from gateway.policy.prefixes import CUTS
from gateway.policy.reasons import Refusal
from gateway.policy.scheduler import Scheduler
from gateway.policy.ticket import Landing, Patience, Ticket
from replica.blocks import BlockPool
from replica.presets import SIM
from replica.scheduler import Scheduler as EngineScheduler
from replica.sequence import Sequence
from tests.replica.support import zeros

NETWORK = 0.001
GRACE = 10.0


def policy(tenants=None, replicas=1, pool=None, **top):
    tenants = {name: {"keys": [name], **t} for name, t in (tenants or {"app": {}}).items()}
    urls = [f"http://r{number}" for number in range(replicas)]
    pools = {"main": {"replicas": urls, **(pool or {})}} | top.pop("pools", {})
    return Policy.model_validate({"pools": pools, "tenants": tenants, **top})


@dataclass(eq=False)
class Job:
    """One call, as its client sees it."""

    at: float
    prompt: int
    output: int
    tenant: str = "app"
    streamed: bool = True
    ceiling: int = 1024
    timeout: float | None = None
    attempts: int = 1
    shared: tuple = ()
    """The (identity, length) of each part that its prompt begins with."""
    bypass: bool = False
    n: int = 1
    """Its choices, each of `output` tokens."""

    attempt: int = 0
    listening: bool = False
    ticket: Ticket | None = None
    replica: str | None = None
    first: float | None = None
    finished: float | None = None
    delivered: float | None = None
    refusals: list = field(default_factory=list)

    def within(self, ttft, tpot):
        if self.delivered is None or self.first - self.at > ttft:
            return False
        return (self.finished - self.first) / max(self.output - 1, 1) <= tpot

    def parts(self):
        return [*self.shared, (id(self), self.prompt - sum(length for _, length in self.shared))]

    def tokens(self):
        parts = (array("I", [hash(name) % 2**31]) * length for name, length in self.parts())
        return sum(parts, array("I"))

    def prefix(self):
        ends = list(itertools.accumulate(length for _, length in self.parts()))
        owners = [name for name, _ in self.parts()]
        cuts = [cut for cut in CUTS if cut <= self.prompt]
        return tuple(hash((c, *owners[: 1 + sum(end < c for end in ends)])) for c in cuts)


class Engine:
    def __init__(
        self,
        world,
        preset=SIM,
        kv=None,
        seqs=None,
        slow=1.0,
        reports="full",
        cache=True,
        per_step=1,
    ):
        """`SIM` has a small KV cache here. `per_step` tokens come in one stream event."""
        self.world, self.timing, self.slow, self.reports = world, preset.timing, slow, reports
        size = preset.size
        kv = kv or (32_000 if preset is SIM else size.kv_tokens)
        pool = BlockPool(kv // 16, prefix_cache=cache)
        self.core = EngineScheduler(pool, seqs or size.max_seqs, size.max_step_tokens, per_step)
        self.listeners = {}
        self.most_waiting = 0
        self._stepping = False

    def add(self, job, on_event):
        """`on_event` is told of each stream event, and whether it is the last of all choices."""
        sequences = [Sequence(job.tokens(), job.output) for _ in range(job.n)]
        unfinished = set(sequences)
        self.listeners |= dict.fromkeys(sequences, (on_event, unfinished))
        self.core.add(*sequences)
        if not self._stepping:
            self._step()

    def _step(self):
        plan = self.core.plan()
        self._stepping = bool(plan)
        self.most_waiting = max(self.most_waiting, len(self.core.waiting))
        if plan:
            self.world.after(self.timing.duration(plan) * self.slow, self._commit, plan)

    def _commit(self, plan):
        for sequence in self.core.commit(plan, zeros(plan)):
            on_event, unfinished = self.listeners[sequence]
            if sequence.finish:
                del self.listeners[sequence]
                unfinished.remove(sequence)
            self.world.after(NETWORK, on_event, not unfinished)
        self._step()

    def load(self):
        core, counters, figures = self.core, self.core.counters, {}
        if self.reports != "none":
            figures |= {"waiting": len(core.waiting), "running": len(core.running)}
        if self.reports in ("full", "usage"):
            figures |= {"kv_usage": core.pool.usage, "preemptions": counters.preemptions}
            figures |= {"generated": counters.generation_tokens}
            figures |= {"prefix_hits": counters.prefix_cache_hits}
        if self.reports == "full":
            figures["kv_capacity"] = core.pool.capacity_tokens
        return Load(**figures)


class World:
    def __init__(self, tenants=None, engines=({}, {}), *, gated=True, usage=True, **settings):
        """Without `gated`, everything is forwarded at once: the control that must do badly."""
        self.now = 1000.0
        self.start = self.now
        self.usage = usage
        mode = "enforce" if gated else "observe"
        self.policy = policy(tenants, len(engines), mode=mode, **settings)
        self.scheduler = Scheduler(self.policy, random.Random(0))
        self.pool = self.scheduler.pools["main"]
        urls = self.policy.pools["main"].replicas
        self.engines = {url: Engine(self, **e) for url, e in zip(urls, engines, strict=True)}
        self._events, self._order, self._jobs, self._open = [], itertools.count(), {}, 0
        for url in urls:
            self._scrape(self.scheduler.add_replica("main", url))
        self.after(0.02, self._tick)

    def counter(self, name):
        return sum(getattr(engine.core.counters, name) for engine in self.engines.values())

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def run(self, jobs):
        """Afterwards, jobs' times are seconds from the start."""
        self._open = len(jobs)
        for job in jobs:
            self.after(job.at, self._bypass if job.bypass else self._attempt, job)
        while self._open or any(engine.listeners for engine in self.engines.values()):
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
            while self.scheduler.decisions:
                self._carry_out(*self.scheduler.decisions.popleft())
        return jobs

    @property
    def time(self):
        return self.now - self.start

    def _tick(self):
        self.scheduler.pump(self.pool, self.now)
        self.after(0.02, self._tick)

    def _scrape(self, replica, last=0.0):
        interval = max(0.025, 0.0025 * len(self.engines))
        if self.now - last >= (0.999 if self.pool.queue else 3.999) * interval:
            last, load = self.now, self.engines[replica.url].load()
            self.after(NETWORK, self._report, replica, load, last)
        self.after(interval, self._scrape, replica, last)

    def _report(self, replica, load, asked):
        replica.gate.report(load, asked, self.now)
        self.scheduler.pump(self.pool, self.now, replica)

    def _bypass(self, job):
        job.listening = True
        engine = list(self.engines.values())[next(self._order) % len(self.engines)]
        engine.add(job, lambda last: self._event(job, None, last))

    def _attempt(self, job):
        account = self.scheduler.accounts[job.tenant]
        job.attempt, job.listening = job.attempt + 1, True
        if job.attempt > 1:
            account.habits.returned(job.attempt)
        patience = Patience(job.timeout, account.habits.attempts_left(job.attempt, sdk=True))
        if job.finished is not None:
            return self._deliver(job)
        if job.ticket is not None:
            self.scheduler.adopt(job.ticket, patience, self.now)
        else:
            demand = Demand(job.prompt, 0, 0, job.ceiling, job.n, job.streamed, job.prefix())
            priority = account.priority("", None)
            ticket = Ticket(next(self._order), account, "main", priority, demand, 1, self.now)
            if refusal := self.scheduler.submit(ticket, patience, self.now):
                return self._give_up_attempt(job, refusal)
            job.ticket, self._jobs[ticket] = ticket, job
        if job.ticket.waiting:
            self.after(job.ticket.wait_until - self.now, self._waited, job, job.attempt)
        if job.timeout:
            self.after(job.timeout, self._timed_out, job, job.attempt)
        return None

    def _waited(self, job, attempt):
        if job.attempt == attempt and job.listening and job.ticket.waiting:
            self._give_up_attempt(job, self.scheduler.refusals.too_long(job.ticket))

    def _timed_out(self, job, attempt):
        if job.attempt == attempt and job.listening and not (job.streamed and job.first):
            self._give_up_attempt(job, None)

    def _give_up_attempt(self, job, refusal):
        job.listening, pause = False, refusal.retry_after if refusal else 0.02
        if refusal:
            job.refusals.append((self.time, refusal))
        if (ticket := job.ticket) and refusal and ticket.drops:
            self._close(job)
        elif ticket:
            self.scheduler.orphan(ticket, self.now)
        if job.attempt < job.attempts:
            self.after(pause, self._attempt, job)
        else:
            self.after(pause + GRACE if job.ticket else 0, self._forget, job)

    def _forget(self, job):
        self._open -= 1
        if job.ticket and job.ticket.waiting:
            job.ticket.account.habits.gave_up(job.attempt)
            self._close(job)

    def _close(self, job, used=None):
        self.scheduler.close(job.ticket, used, self.now)
        job.ticket = None

    def _carry_out(self, ticket, decision):
        job = self._jobs[ticket]
        if isinstance(decision, Refusal):
            job.ticket = None
            if job.listening:
                self._give_up_attempt(job, decision)
            return
        job.replica = decision.replica
        engine = self.engines[decision.replica]
        self.after(NETWORK, engine.add, job, lambda last: self._event(job, decision, last))

    def _event(self, job, flight, last):
        job.first = job.first or self.time
        if flight and job.streamed:
            self.scheduler.output(flight, 1, self.now)  # it takes an event for one token
        if not last:
            return
        job.finished = self.time
        if flight:
            ticket, output = flight.ticket, job.n * job.output
            ticket.account.lengths["main"].learn(ticket.demand, self.usage * job.prompt, output)
            self.scheduler.land(flight, Landing.DONE, output, self.now)
            self._close(job, (job.prompt if self.usage else ticket.prompt) + output)
        if job.listening:
            self._deliver(job)

    def _deliver(self, job):
        job.delivered, job.listening = self.time, False
        self._open -= 1


def arrivals(rng, *phases):
    """Poisson arrival times for phases of (seconds, calls a second), each with its phase."""
    start = 0.0
    for number, (seconds, rate) in enumerate(phases):
        at = start
        while (at := at + rng.expovariate(rate)) < start + seconds:
            yield at, number
        start += seconds


def chat(rng, at, **options):
    return Job(at, rng.randint(100, 400), rng.randint(20, 100), **options)


def document(rng, at, **options):
    return Job(at, rng.randint(4000, 8000), rng.randint(60, 200), **options)
