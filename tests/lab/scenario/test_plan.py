import json
from collections import Counter
from dataclasses import replace
from itertools import islice, takewhile
from statistics import quantiles

import pytest

from lab.errors import LabError
from lab.load.prompts import Prompts
from lab.scenario.plan import Traffic
from lab.scenario.schema import Arm
from lab.scenario.variants import for_arm
from tests.lab.scenario.test_catalog import shipped

PROMPTS = Prompts("lab", scripted=True)


def calls(name, *settings, arm="tidegate", seed=1):
    scenario = shipped(name, *settings)
    whole, _ = for_arm(scenario, scenario.arms[arm])
    return Traffic(whole, seed).plan(dict.fromkeys(range(3), 15.5)).calls


def messages(call):
    return json.loads(PROMPTS.body(call))["messages"]


def prompt_text(call):
    return "".join(message["content"] for message in messages(call))


def shared(*calls):
    """The length of their prompts' common prefix."""
    columns = zip(*map(prompt_text, calls), strict=False)
    return len(list(takewhile(lambda column: len(set(column)) == 1, columns)))


def test_load_is_a_multiple_of_capacity():
    plan = calls("storm")
    assert Counter(call.phase for call in plan) == {"before": 28, "burst": 151, "later": 223}
    assert all(3 <= call.at <= 6.6 for call in plan if call.phase == "burst")
    assert [call.at for call in plan] == sorted(call.at for call in plan)


def test_every_arm_gets_the_same_calls_and_another_seed_does_not():
    assert [replace(call, attempts=1) for call in calls("storm")] == calls(
        "storm", arm="retries-off"
    )
    assert calls("storm", seed=2) != calls("storm")


def test_prompts_have_their_length_and_differ_from_their_first_bytes():
    plan = calls("tiers")
    texts = [messages(call)[0]["content"] for call in plan]
    assert [len(text) for text in texts] == [call.prompt for call in plan]
    assert len({text[:12] for text in texts}) == len(plan)
    assert [len(PROMPTS.expected(call)) for call in plan] == [call.output for call in plan]
    assert {json.loads(PROMPTS.body(call))["max_tokens"] for call in plan} == {1024}


def test_a_turn_repeats_its_conversation_and_the_replies_in_it():
    plan = calls("multi-turn")
    later = [call for call in plan if call.previous]
    assert len(later) > 0.7 * len(plan)
    for call in later:
        answer = {"role": "assistant", "content": PROMPTS.expected(call.previous)}
        assert messages(call)[:-1] == [*messages(call.previous), answer]
        assert sum(len(m["content"]) for m in messages(call)) + call.output == call.size
    assert max(len(messages(call)) for call in plan) == 2 * 8


def test_a_thousand_tenants_with_heavy_tails_and_a_bypass():
    plan = calls(
        "calm-batch",
        "phases.0.calls=20000",
        "tenants.app.count=1000",
        "client.bypass=0.25",
        "shapes.chat.prompt={median: 200, p99: 4000, max: 8000}",
    )
    percentiles = quantiles((call.prompt for call in plan), n=100)
    assert (percentiles[49], percentiles[98]) == pytest.approx((200, 4000), rel=0.1)
    assert max(call.prompt for call in plan) == 8000
    assert len({call.tenant for call in plan}) == 1000
    assert sum(call.bypass for call in plan) == pytest.approx(5000, rel=0.05)


def test_keys_repeat_across_tenants_but_never_within_one():
    keyed = [call for call in calls("chaos", "phases.0.calls=1000") if call.key]
    assert len({(call.tenant, call.key) for call in keyed}) == len(keyed)
    assert len({call.key for call in keyed}) < len(keyed) / 2


def test_leaving_a_tenant_out_does_not_change_the_others_calls():
    scenario, _ = for_arm(shipped("tiers"), Arm(via="direct"))
    everyone = Traffic(scenario, 1).plan({}).calls
    assert Traffic(scenario, 1).plan({}, ["low"]).calls == [c for c in everyone if c.group != "low"]


def test_a_users_calls_do_not_depend_on_how_far_the_others_have_got():
    scenario, _ = for_arm(shipped("squeeze"), Arm(via="direct"))
    ahead, level = (Traffic(scenario, 1).plan({}) for _ in range(2))
    others = list(islice(ahead.users[0], 5))
    own = list(islice(ahead.users[1], 5))
    assert own == list(islice(level.users[1], 5))
    assert len({call.id for call in own + others}) == 10
    assert (len(ahead.users), {call.group for call in ahead.calls}) == (200, {"high"})


def test_two_synthetic_phases_share_no_text():
    phase = "{{name: {}, trace: synthetic, duration: 5s}}".format
    plan = calls("conversations", f"phases=[{phase('a')}, {phase('b')}]")
    a, b = ({p.opening for c in plan if c.phase == name for p in c.history} for name in "ab")
    assert a and b and a.isdisjoint(b)


def test_a_plan_too_large_for_memory_is_refused():
    with pytest.raises(LabError, match="past 1,000,000 calls"):
        calls("tiers", "phases.0.rate=1000000000")
