"""The program of a worker on this machine: a `Replica` that answers calls on a socket."""

import gc
import sys
from contextlib import suppress
from multiprocessing.connection import Connection


def serve() -> None:
    """Imports come before the first call, so they overlap the parent's planning."""
    # The imports make a million objects that live for good; collecting among them is wasted.
    gc.disable()
    from vramplan.runner.replica import Replica

    gc.freeze()
    gc.enable()
    replica = Replica()
    with Connection(int(sys.argv[1])) as parent, suppress(EOFError, ConnectionError):
        while True:
            method, *arguments = parent.recv()
            parent.send(getattr(replica, method)(*arguments))
