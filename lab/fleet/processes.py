"""Child processes that cannot outlive the lab.

Every child joins the process group of a small shell that waits on a pipe from the lab. However
the lab ends, SIGKILL included, the pipe closes and the shell kills its whole group. Ctrl-C does
not reach that group, so the lab decides the order in which things stop.
"""

import asyncio
import os
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Self

import aiohttp
import psutil

from lab.errors import LabError

HOST = "127.0.0.1"
START_TIMEOUT = 600  # a replica may have a model to download
_POLL = 0.05
_WARDEN = """trap "" HUP; read -r _; [ -z "$1" ] || rm -rf -- "$1"; kill -s KILL 0"""
# Below those that the kernel gives to other sockets, since a server may be slow to bind its own.
_PORTS = range(10_000, 32_768)
_handed_out: set[int] = set()


def free_port() -> int:
    """A port that nothing listens on, and that this process has not handed out already."""
    while True:
        if (port := secrets.choice(_PORTS)) not in _handed_out:
            with suppress(OSError), socket.create_server((HOST, port)):
                _handed_out.add(port)
                return port


def url_of(port: int) -> str:
    return f"http://{HOST}:{port}"


def program(name: str) -> str | None:
    """An outside program: on PATH, beside this Python, or where Debian puts servers."""
    places = [*os.get_exec_path(), str(Path(sys.executable).parent), "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(places))


def module(name: str, *args: object) -> list[str]:
    """The command that runs one of Tidegate's packages in this interpreter."""
    return [sys.executable, "-P", "-m", name, *map(str, args)]


@dataclass(frozen=True)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    log: Path
    trackers: list[psutil.Process] = field(default_factory=list)

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def failure(self, what: str) -> LabError:
        tail = self.log.read_text(errors="replace").splitlines()[-12:]
        return LabError("\n  ".join([f"{self.name} {what}. The end of {self.log}:", *tail]))

    async def exited(self, poll: float = _POLL) -> int:
        while self.alive:
            await asyncio.sleep(poll)
        return self.process.returncode

    def kill(self) -> None:
        """At once, and with the processes that it has started, as when its machine fails."""
        if not self.alive:
            return
        root = psutil.Process(self.process.pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                if "multiprocessing.resource_tracker" in " ".join(process.cmdline()):
                    self.trackers.append(process)  # it frees the others' shared memory, and exits
                else:
                    process.kill()
                    # Intel's OpenMP runtime, which vLLM loads on a CPU, would leave this behind.
                    Path(f"/dev/shm/__KMP_REGISTERED_LIB_{process.pid}_{os.getuid()}").unlink(
                        missing_ok=True
                    )

    async def stop(self, patience: float) -> None:
        """Ask it to finish its work, and kill it if that takes too long."""
        self.process.terminate()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.exited(), patience)
        self.kill()
        await self.exited()


class Processes:
    """Starts children, each with a log in `folder`, and kills those that are left at the end.

    With no folder it makes a temporary one, which the shell removes. That is also the children's
    TMPDIR, since one that is killed cannot tidy up.
    """

    def __init__(self, folder: Path | None = None, core: int | None = None) -> None:
        self.folder = folder or Path(mkdtemp(prefix="tidegate-lab-"))
        self._temporary = "" if folder else str(self.folder)
        # Pinned from their first instruction: runtimes size their thread pools as they start.
        self._pin = [] if core is None else ["taskset", "--cpu-list", str(core)]
        self._children: list[Child] = []

    async def __aenter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._warden = subprocess.Popen(
            ["/bin/sh", "-c", _WARDEN, "warden", self._temporary],
            stdin=subprocess.PIPE,
            process_group=0,
        )
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=True), timeout=aiohttp.ClientTimeout(5)
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        for child in self._children:
            child.kill()
            child.process.wait()
        psutil.wait_procs([tracker for child in self._children for tracker in child.trackers], 2)
        self._warden.communicate()
        await self.http.close()

    def start(self, name: str, argv: Sequence[str], env: Mapping[str, str] | None = None) -> Child:
        """A child that is started again under its name, as after a kill, continues its log."""
        log = self.folder / f"{name}.log"
        restarted = any(child.name == name for child in self._children)
        scratch = {"TMPDIR": self._temporary} if self._temporary else {}
        with log.open("ab" if restarted else "wb") as output:
            process = subprocess.Popen(
                [*self._pin, *argv],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **scratch, **(env or {})},
                process_group=self._warden.pid,
            )
        self._children.append(Child(name, process, log))
        return self._children[-1]

    def command(self, name: str, argv: Sequence[str]) -> Child:
        """A child whose log has only what it prints itself."""
        (self.folder / f"{name}.log").unlink(missing_ok=True)
        return self.start(name, argv)

    async def output(self, name: str, argv: Sequence[str]) -> str:
        """Run a command to its end, and return what it printed."""
        child = self.command(name, argv)
        if await child.exited(poll=0.002) != 0:
            raise child.failure("failed")
        return child.log.read_text(errors="replace")

    async def get(self, url: str) -> bytes | None:
        """The page, or None unless it is a 200."""
        try:
            async with self.http.get(url) as response:
                return await response.read() if response.status == 200 else None
        except aiohttp.ClientError, TimeoutError:
            return None

    async def ready(self, child: Child, url: str) -> None:
        try:
            async with asyncio.timeout(START_TIMEOUT):
                while await self.get(url) is None:
                    if not child.alive:
                        raise child.failure("did not start")
                    await asyncio.sleep(_POLL)
        except TimeoutError:
            raise child.failure(f"was not ready after {START_TIMEOUT} s") from None
