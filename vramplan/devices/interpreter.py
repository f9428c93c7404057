"""The one way to call our own functions in another Python process.

It is a fresh interpreter with the parent's import path. A `multiprocessing` child would import
the caller's main script again, which a notebook or an unguarded script cannot allow.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from vramplan.core import VramplanError
from vramplan.devices.process import Supervised

_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"


class Interpreter(Supervised):
    """A supervised Python process that answers calls, and keeps its modules between them.

    Send one call at a time, so that neither side can block the other on a full socket. `prepare`
    runs there at once, ahead of the first call. `options` are those of `Supervised`.
    """

    def __init__(self, prepare: Callable[[], object] | None = None, **options: Any) -> None:
        self.socket, far_end = Pipe()
        with far_end:
            descriptor, paths = far_end.fileno(), map(os.path.abspath, sys.path)
            command = [sys.executable, "-c", _PROGRAM, str(descriptor), *paths]
            super().__init__(command, pass_fds=[descriptor], stdin=subprocess.DEVNULL, **options)
        self.send(prepare)

    def send(self, function: Callable[..., object] | None, *arguments: object) -> None:
        with suppress(ConnectionError):  # `receive` reports the death.
            self.socket.send((function, arguments))

    def receive(self) -> Any:
        """Wait for the call's result. Raises its VramplanError, or EOFError if the process died."""
        try:
            result = self.socket.recv()
        except OSError as error:  # It died in the middle of a message.
            raise EOFError from error
        if isinstance(result, VramplanError):
            raise result
        return result

    def stop(self, grace_seconds: float = 0) -> int | None:
        """End it, by default at once: it holds nothing worth a tidy exit."""
        with self.socket:
            return super().stop(grace_seconds)


def serve() -> None:
    """The child's side. It stays until it is stopped, so its high-water mark can be read."""
    with Connection(int(sys.argv[1])) as parent, suppress(EOFError, ConnectionError):
        if prepare := parent.recv()[0]:
            prepare()
        while True:
            function, arguments = parent.recv()
            try:
                result = function(*arguments)
            except VramplanError as error:
                result = error
            parent.send(result)
    os._exit(0)
