"""A loader's own error, as one that says what could not be loaded."""

from collections.abc import Iterator
from contextlib import contextmanager

from vramplan.core import InputError
from vramplan.engine.backend import is_out_of_memory


@contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Loaders raise whatever they like on a file that is off.
        if is_out_of_memory(error) or isinstance(error, InputError):
            raise
        cause = " ".join(str(error).split())[:400]
        raise InputError(
            f"Cannot load {what}: {cause} Running needs a complete folder, or a hub id that you "
            "have access to (see HF_TOKEN)."
        ) from error
