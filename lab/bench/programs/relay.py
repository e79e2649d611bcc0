"""The least that a proxy on aiohttp can do, and so the floor under Tidegate's own cost.

Its arguments are a port and the replicas' URLs.
"""

import asyncio
import sys
from itertools import cycle

import aiohttp
import uvloop
from aiohttp import web

from lab.fleet.processes import HOST


async def serve(port: int, replicas: list[str]) -> None:
    turn = cycle(replicas)
    http = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
    )

    async def relay(request: web.BaseRequest) -> web.StreamResponse:
        url, body = next(turn) + request.path, await request.content.read()
        async with http.request(request.method, url, data=body) as reply:
            headers = {"Content-Type": reply.headers.get("Content-Type", "text/plain")}
            if reply.content_length is not None:
                return web.Response(body=await reply.read(), status=reply.status, headers=headers)
            response = web.StreamResponse(status=reply.status, headers=headers)
            await response.prepare(request)
            while chunk := await reply.content.readany():
                await response.write(chunk)
            return response

    server = web.Server(relay, handler_cancellation=True, access_log=None)
    listener = await asyncio.get_running_loop().create_server(server, HOST, port, backlog=4096)
    await listener.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), sys.argv[2:]))
