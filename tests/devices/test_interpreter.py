import os
import sys
from functools import partial

import psutil
import pytest

from vramplan import InputError
from vramplan.core.units import parse_seconds
from vramplan.devices.interpreter import Interpreter


def call(child, function, *arguments):
    child.send(function, *arguments)
    return child.receive()


def test_it_is_prepared_first_and_keeps_its_state_past_a_refusal(tmp_path):
    with Interpreter(partial(os.chdir, tmp_path), env={"GIVEN": "yes"}) as child:
        pid = call(child, os.getpid)
        with pytest.raises(InputError, match="soon"):
            call(child, parse_seconds, "soon")
        assert (call(child, os.getcwd), call(child, os.getenv, "GIVEN")) == (str(tmp_path), "yes")
        assert call(child, os.getpid) == pid != os.getpid()
    assert not psutil.pid_exists(pid)


def test_it_imports_from_where_its_parent_does(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def twice(text):\n    return 2 * text\n")
    monkeypatch.syspath_prepend(tmp_path)
    from only_here import twice

    with Interpreter() as child:
        assert call(child, twice, "ab" * 10**6) == "ab" * 2 * 10**6, "past a socket's buffer"


def test_its_death_is_the_end_of_its_answers():
    with Interpreter() as child:
        for _ in range(2):
            with pytest.raises(EOFError):
                call(child, sys.exit, 7)
        assert child.wait() == 7
