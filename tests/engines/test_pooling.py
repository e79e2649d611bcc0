"""Embeddings and reranking, each on a vLLM of its own."""

import openai
import pytest

from tests.engines.observed import logged, replica_shows
from tests.engines.vllm import KEY

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "What causes the tides?"
DOCUMENTS = ["Bake the bread for an hour.", "The moon's gravity pulls on the oceans."]


@pytest.fixture(scope="module")
def servers(launcher):
    servers = {model: launcher.start_vllm(model, {}) for model in (EMBEDDER, RERANKER)}
    launcher.wait_for(servers.values())
    yield servers
    for server in servers.values():
        server.kill()


@pytest.mark.parametrize("encoding", [openai.omit, "float"], ids=["base64", "float"])
async def test_embeddings(front, connect, servers, encoding):
    gw, sdks = await front(servers[EMBEDDER])
    request = {"model": "m", "input": [QUERY, *DOCUMENTS], "encoding_format": encoding}
    reply = await sdks.openai.embeddings.create(**request)
    direct = await connect(servers[EMBEDDER], KEY).openai.embeddings.create(**request)
    assert [len(item.embedding) for item in reply.data] == [384] * 3
    for item, expected in zip(reply.data, direct.data, strict=True):
        assert item.embedding == pytest.approx(expected.embedding, abs=0.02)  # batches differ
    assert (await logged(gw)).prompt_tokens == direct.usage.prompt_tokens
    await replica_shows(gw, servers[EMBEDDER], engine="vllm", state="up")


async def test_an_input_that_is_too_long(front, servers):
    gw, sdks = await front(servers[EMBEDDER])
    with pytest.raises(openai.BadRequestError, match="context length"):
        await sdks.openai.embeddings.create(model="m", input="tide " * 600)
    assert (await logged(gw)).executions == 1


async def test_rerank(front, servers):
    gw, sdks = await front(servers[RERANKER])
    request = {"model": "m", "query": QUERY, "documents": DOCUMENTS}
    reply = await sdks.openai.post("/rerank", body=request, cast_to=object)
    assert [result["document"]["text"] for result in reply["results"]] == DOCUMENTS[::-1]
    assert (await logged(gw)).prompt_tokens == reply["usage"]["total_tokens"]


async def test_score(front, servers):
    gw, sdks = await front(servers[RERANKER])
    request = {"model": "m", "queries": QUERY, "documents": DOCUMENTS}
    reply = await sdks.openai.post("/score", body=request, cast_to=object)
    bread, moon = (item["score"] for item in reply["data"])
    assert bread < moon
    assert (await logged(gw)).prompt_tokens == reply["usage"]["prompt_tokens"]
