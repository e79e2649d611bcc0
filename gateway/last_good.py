"""The newest policy that any worker has accepted, for the workers that cannot get it from the file.

It holds secrets, so it lives in a nameless file, in memory where the system can, which the workers
inherit. A worker that is killed while it writes leaves the earlier policy in place.
"""

import contextlib
import fcntl
import os
import pickle
import struct
import tempfile
from collections.abc import Iterator

from gateway.config.schema import Policy

_HEADER = struct.Struct("dQQ")  # when the policy's file was read; the pickle's offset and length


class LastGood:
    def __init__(self, policy: Policy) -> None:
        if memfd_create := getattr(os, "memfd_create", None):
            self._file: int = memfd_create("tidegate-policy")
        else:
            with tempfile.TemporaryFile() as file:
                self._file = os.dup(file.fileno())
        os.pwrite(self._file, _HEADER.pack(-1.0, _HEADER.size, 0), 0)
        self.save(policy, 0.0)

    def save(self, policy: Policy, read_at: float) -> None:
        """`read_at` is by the monotonic clock, which all processes of a machine share."""
        data = pickle.dumps(policy)
        with self._locked() as (newest, offset, length):
            if read_at > newest:
                offset = _HEADER.size if _HEADER.size + len(data) <= offset else offset + length
                if os.pwrite(self._file, data, offset) == len(data):
                    os.pwrite(self._file, _HEADER.pack(read_at, offset, len(data)), 0)

    def load(self) -> Policy:
        with self._locked() as (_, offset, length):
            data = os.pread(self._file, length, offset)
        policy: Policy = pickle.loads(data)
        return policy

    @contextlib.contextmanager
    def _locked(self) -> Iterator[tuple[float, int, int]]:
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            yield _HEADER.unpack(os.pread(self._file, _HEADER.size, 0))
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)
