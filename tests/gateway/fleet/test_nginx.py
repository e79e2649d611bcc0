"""Two gateways behind the nginx configuration that the docs give."""

import asyncio
import contextlib
import re
import socket
import subprocess
from pathlib import Path

from tests.gateway.engine import TEXT
from tests.gateway.harness import CHAT, chat
from tests.gateway.redis_server import require
from tests.gateway.waiting import free_port, until

ROLLOUT = Path(__file__).parents[3] / "docs/rollout.md"


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.asynccontextmanager
async def nginx(folder, gateways):
    port, [documented] = free_port(), re.findall("```nginx\n(.*?)```", ROLLOUT.read_text(), re.S)
    [server] = re.findall(r"server 127.0.0.1:8080.*;", documented)
    servers = " ".join(server.replace("8080", str(gateway.port)) for gateway in gateways)
    http = documented.replace(":8000", f":{port}").replace(server, servers)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    http += "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    top = "daemon off; master_process off; pid nginx.pid; events {}"
    (folder / "nginx.conf").write_text(f"{top} http {{ access_log off; {http} }}")
    command = [require("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "error.log"]
    with subprocess.Popen(command) as process:
        try:
            await until(lambda: listening(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


async def test_no_call_fails_while_one_gateway_finishes_a_long_stream(fleet, engine, tmp_path):
    a, b = await fleet(engine, timeouts={"notice": "100ms"})
    engine.hold_at = 2
    stream = await a.chat(stream=True).heard()
    engine.hold_at = None
    async with nginx(tmp_path, (a, b)) as url:

        async def calls():
            answers = await asyncio.gather(*(b.post(url + CHAT, chat()) for _ in range(8)))
            assert {answer.status for answer in answers} == {200}

        await calls()
        assert a.records
        stopped = a.stop()
        for _ in range(20):
            await calls()
            await asyncio.sleep(0.01)
        assert not listening(a.port)
    engine.release()
    assert (await stream).text == TEXT[:8]
    await stopped
