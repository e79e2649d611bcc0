from gateway.telemetry import families as m
from gateway.telemetry.history import STEPS, History, combine
from gateway.telemetry.observer import Observer
from gateway.telemetry.samples import Samples
from tests.gateway.telemetry.support import PLACE, Story, sum_up
from tests.gateway.waiting import until


def test_it_is_bounded_and_forgets_idle_tenants():
    story = Story().then(400)
    assert set(story.history.past().tenants) == {"chat", "bulk"}
    past = story.then(30, calls=0, chat=(0, 0)).history.past()
    assert (len(past.steps), past.tenants) == (STEPS, {})


def test_only_the_rise_of_an_engines_counter_counts():
    history = History(Samples(), 0)
    for step, count in enumerate([500, 503, 0, 2, None, 4], 1):  # it restarts, and misses a scrape
        samples = Samples()
        samples[m.PREEMPTIONS].update({} if count is None else {PLACE: count})
        history.record(samples, 2 * step)
    assert history.past().recent().preemptions == 5


def test_workers_add_their_calls_and_queues_but_not_the_replicas_they_all_see():
    ahead = Story().then(62, queued=3, preemptions=1)
    behind = Story().then(60, queued=4, preemptions=1)
    past = combine([ahead.history.past(), behind.history.past()])
    assert {step.met for step in past.of(("pool", "m"))} == {22}
    recent = past.recent()
    assert (recent.seconds, recent.queue, recent.preemptions) == (30, 7, 15)
    assert past.tenants["chat"].mean(past.tenants["chat"].met) == 1


def test_a_restarted_worker_has_the_others_past():
    old, new = Story().then(60), Story()
    assert combine([new.history.past(), old.history.past()]).recent().met == 165
    assert combine([new.history.past()]).recent().seconds == 0


def test_a_restarted_workers_counters_do_not_look_like_a_restart_of_all():
    old, new = Samples(), Samples()
    old[m.COST]["m",], old[m.CALLS]["a", "m"], old[m.DEGRADED][()] = 50, 7, 1
    new[m.COST]["m",], new[m.CALLS]["a", "m"], new[m.DEGRADED][()] = 2, 1, 0
    new.merge(old.encode())
    assert [new.total(family) for family in (m.COST, m.CALLS, m.DEGRADED)] == [50, 8, 1]


async def test_a_worker_answers_for_its_siblings(gateway, engine):
    workers = [await gateway(engine), await gateway(engine)]
    for worker, calls in zip(workers, (1, 4), strict=True):
        for _ in range(calls):
            await worker.chat()
        sum_up(worker, seconds=10)

    async def ask():
        return [workers[1].server.observer.report()]

    observer = Observer(workers[0].core, ask)
    observer.history = workers[0].server.observer.history
    status = await observer.status(with_series=False)
    assert round(status["tenants"]["anonymous"]["recent"]["goodput"], 3) == 0.5
    assert status["tenants"]["anonymous"]["delivered"] == {"met": 5}


async def test_a_gateway_records_its_history_unasked(gateway, engine):
    gw = await gateway(engine)
    await gw.chat()
    await until(lambda: gw.server.observer.history.past().recent().met == 1)
