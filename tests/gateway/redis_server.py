"""A real redis-server of the test's own, which can be frozen, killed and started again."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import time

import pytest

from tests.gateway.waiting import PATIENCE, free_port


def require(program):
    """A program's path. Without it a test skips, except under CI, where it fails."""
    if path := shutil.which(program):
        return path
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return give_up(f"{program} is not installed")


class RedisServer:
    def __init__(self, folder, *options):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._command = [require("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--save", "", "--dir", str(folder), *options]
        self._process = None

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + PATIENCE
        while self._process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.005)
        raise AssertionError("redis-server did not start")

    async def restart(self):
        """Empty, on the same port."""
        self.kill()
        await asyncio.to_thread(self.start)

    def freeze(self):
        """Its sockets stay open, and silent."""
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.wait()
