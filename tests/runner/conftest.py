import pytest

from tests.runner.running import generate_arguments, read_rows, write_questions


@pytest.fixture(scope="session")
def questions(tmp_path_factory):
    return write_questions(tmp_path_factory.mktemp("questions") / "questions.jsonl")


@pytest.fixture(scope="session")
def unbroken(cli, questions, tiny_model, tmp_path_factory):
    """One worker's run with nothing in its way: what the command printed, and its rows."""
    out = tmp_path_factory.mktemp("unbroken") / "out.jsonl"
    finished = cli(*generate_arguments(questions, tiny_model, out, "--devices", "cpu"))
    assert [file.name for file in out.parent.iterdir()] == ["out.jsonl"], finished.stderr
    return finished, read_rows(out)
