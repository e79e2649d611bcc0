"""The scripted engine and the replica stand in for vLLM elsewhere. Here they are held to it.

A stand-in may leave a field out. It may not invent one, change its type, or reorder events.
"""

import itertools
import re
from types import SimpleNamespace

import aiohttp
import pytest

from lab.fleet.processes import free_port, module, url_of
from replica.script import directive
from tests.engines.vllm import KEY, say
from tests.gateway.engine import answers
from tests.gateway.harness import CHAT, Attempt, chat

USAGE = {"include_usage": True}
MODES = {"whole": {}, "streamed": {"stream": True}}
COUNTED_MODES = MODES | {
    "usage": {"stream": True, "stream_options": USAGE},
    "running-usage": {"stream": True, "stream_options": USAGE | {"continuous_usage_stats": True}},
}
CASES = [
    *itertools.product(["scripted", "replica"], ["chat", "completions"], COUNTED_MODES),
    *itertools.product(["scripted"], ["responses", "messages"], MODES),
]
either_stand_in = pytest.mark.parametrize("stand_in", ["scripted", "replica"], indirect=True)


@pytest.fixture(scope="module")
def replica(launcher):
    port = free_port()
    argv = module("replica", "--port", port, "--model", "sim", "--served-model-name", "m")
    child = launcher.processes.start("replica", [*argv, "--metrics", "vllm", "--api-key", KEY])
    yield launcher.wait_for([SimpleNamespace(child=child, url=url_of(port))])[0]
    child.kill()


@pytest.fixture
async def scripted(new_engine):
    engine = await new_engine(key=KEY)
    engine.text = "abcd"
    return engine


@pytest.fixture
def stand_in(request, scripted, replica):
    return {"scripted": scripted, "replica": replica}[request.param]


def request_for(api, prompt, **fields):
    path, body = {
        "chat": (CHAT, chat(prompt)),
        "completions": ("/v1/completions", {"prompt": prompt}),
        "responses": ("/v1/responses", {"input": prompt}),
        "messages": ("/v1/messages", chat(prompt, max_tokens=100)),
    }[api]
    return path, body | fields


async def send(server, path, body=None, key=KEY):
    method, body = ("GET", None) if body is None else ("POST", {"model": "m"} | body)
    options = {"json": body, "headers": {"Authorization": f"Bearer {key}"}}
    return await Attempt(lambda: aiohttp.request(method, server.url + path, **options))


def documents(answer):
    return answer.events or [answer.json]


def fields(value, path=""):
    """The path and type of everything in a JSON value."""
    yield path, type(value).__name__
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from fields(inner, f"{path}.{name}")
    elif isinstance(value, list):
        for inner in value:
            yield from fields(inner, f"{path}[]")


def steps(document):
    """What a document tells a client, in order, without its words and numbers."""
    if "choices" not in document:
        inner = document.get("response") or document.get("delta") or document
        ending = [inner.get("status"), inner.get("stop_reason")] if isinstance(inner, dict) else []
        yield document.get("type") or document.get("object"), *ending
        return
    kind = document["object"], "usage" in document
    for choice in document["choices"] or [{}]:
        said = choice.get("delta") or choice.get("message") or {}
        text, finish = choice.get("text") or said.get("content"), choice.get("finish_reason")
        marks = {
            "role": said.get("role"),
            "text": text,
            "stop": finish == "stop",  # vLLM merges it with the last text when it is behind
            "length, with text" if text else "length, alone": finish == "length",
            "no choice": not choice,
        }
        yield from ((*kind, mark) for mark, present in marks.items() if present)


def outline(answer):
    names = re.findall(rb"^(?:event: .*|data: \[DONE\])", answer.body, re.MULTILINE)
    told = [step for document in documents(answer) for step in steps(document)]
    runs = [[key for key, _ in itertools.groupby(items)] for items in (names, told)]
    return answer.status, answer.headers["Content-Type"].partition(";")[0], *runs


def assert_alike(imitation, real):
    def all_fields(answer):
        return {f for d in documents(answer) for f in fields(d, d.get("type", ""))}

    assert outline(imitation) == outline(real)
    assert all_fields(imitation) - all_fields(real) == set()


@pytest.mark.parametrize(("stand_in", "api", "mode"), CASES, indirect=["stand_in"])
@pytest.mark.parametrize("limited", [False, True], ids=["stops", "reaches-its-limit"])
async def test_replies(vllm, stand_in, api, mode, limited):
    limit = {"max_output_tokens" if api == "responses" else "max_tokens": 2} if limited else {}
    options = COUNTED_MODES[mode] | limit
    real = await send(vllm, *request_for(api, say("One two three"), **options))
    assert real.status == 200
    assert_alike(await send(stand_in, *request_for(api, directive(4), **options)), real)


@pytest.mark.parametrize(
    ("stand_in", "api"),
    [("replica", "chat"), ("scripted", "chat"), ("scripted", "messages")],
    indirect=["stand_in"],
)
async def test_errors(vllm, scripted, stand_in, api):
    scripted.script = answers(400)
    path, body = request_for(api, "hi", temperature=-1)
    imitation, real = await send(stand_in, path, body), await send(vllm, path, body)
    assert (imitation.status, imitation.json.keys()) == (real.status, real.json.keys())
    for name in real.json["error"].keys() - {"message", "param"}:
        assert imitation.json["error"][name] == real.json["error"][name]


@either_stand_in
async def test_the_key_covers_only_v1(vllm, stand_in):
    requests = [("/health",), ("/metrics",), ("/tokenize", {"prompt": "hi"}), ("/v1/models",)]
    for request in [*requests, (CHAT, chat())]:
        imitation, real = [await send(to, *request, key="wrong") for to in (stand_in, vllm)]
        assert imitation.status == real.status, request


@either_stand_in
async def test_tokenize_shows_that_a_message_is_continued(vllm, stand_in):
    async def tokens(server, text, *, continued):
        messages = [*chat()["messages"], {"role": "assistant", "content": text}]
        flags = {"continue_final_message": continued, "add_generation_prompt": False}
        return (await send(server, "/tokenize", {"messages": messages, **flags})).json["tokens"]

    for server, continued in itertools.product([vllm, stand_in], [False, True]):
        short, long = [await tokens(server, text, continued=continued) for text in ("a", "a b")]
        assert (long[: len(short)] == short) == continued


@either_stand_in
async def test_metrics_have_vllms_names_and_labels(vllm, stand_in):
    async def series(server):
        page = (await send(server, "/metrics")).body.decode()
        samples = re.findall(r"^(vllm:\w+)\{(.*)\}", page, re.MULTILINE)
        return {(name, label) for name, text in samples for label in re.findall(r'(\w+)="', text)}

    imitation = await series(stand_in)
    assert ("vllm:num_requests_waiting", "model_name") in imitation
    for_the_lab = {"executions", "prompt_tokens_computed", "schedule_slip_seconds"}
    invented = {name for name, _ in imitation - await series(vllm)}
    assert invented <= {f"vllm:{name}_total" for name in for_the_lab}
