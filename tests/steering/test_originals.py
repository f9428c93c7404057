"""What a trial's script does to the user's files is undone."""

import os
import subprocess
import sys

import pytest

from vramplan.prober.steered import LaunchSteering
from vramplan.prober.ways import Way


def files(folder):
    return {
        str(each.relative_to(folder)): each.readlink() if each.is_symlink() else each.read_text()
        for each in folder.rglob("*")
        if each.is_symlink() or each.is_file()
    }


@pytest.fixture
def trial(tmp_path):
    (mine := tmp_path / "mine" / "out").mkdir(parents=True)
    (mine / "weights").write_text("trained")
    (mine / "latest").symlink_to("weights")
    (mine.parent / "notes").write_text("kept")
    steering = LaunchSteering(tmp_path, Way.INSIDE, is_trial=True)

    def start(code):
        program = [sys.executable, "-c", f"import os, pathlib, shutil\n{code}"]
        return subprocess.Popen(program, cwd=mine.parent, env=os.environ | steering.env)

    return mine.parent, steering, start


@pytest.mark.parametrize(
    "code",
    [
        "open('notes', 'w').write('one'); open('notes', 'w').write('two')",
        "pathlib.Path('out/latest').write_text('through the link')",
        "shutil.rmtree('out')",
        "os.remove('out/latest'); os.symlink('../notes', 'out/latest')",
        "os.replace('notes', 'out/weights')",
        "shutil.copy('notes', 'out/weights')",
        "os.rename('out', 'older'); os.mkdir('out'); open('out/weights', 'w')",
        "shutil.rmtree('out'); os.rename('notes', 'out'); open('out', 'w')",
        "import pyarrow.parquet as q, pyarrow; q.write_table(pyarrow.table({'a': [1]}), 'notes')",
        pytest.param("import torch; torch.save(0, 'out/weights')", marks=pytest.mark.slow),
        pytest.param(
            "from safetensors.torch import save_file; save_file({}, 'out/weights')",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_it_is_put_back(trial, code):
    folder, steering, start = trial
    before = files(folder)
    assert start(code).wait() == 0
    assert steering.restore_originals()
    assert files(folder) == before


@pytest.mark.slow
def test_a_saved_tokenizer_is_put_back(trial, tiny_model):
    folder, steering, start = trial
    (older := folder / "out" / "tokenizer.json").write_text("older")
    os.utime(older, (0, 0))
    load = f"from transformers import AutoTokenizer as T; own = T.from_pretrained('{tiny_model}')"
    assert start(f"{load}; own.save_pretrained('out')").wait() == 0
    assert steering.restore_originals() == [older]
    assert older.read_text() == "older"


def test_what_is_too_large_to_copy_is_not_touched(trial):
    folder, steering, start = trial
    large = folder / "out" / "checkpoint"
    large.touch()
    os.truncate(large, 2**31)
    os.utime(large, (0, 0))
    with start("shutil.rmtree('out')") as process:
        while process.poll() is None and not steering.channel.has("unsteered"):
            pass
        process.kill()
    assert "VRAMPLAN_TRIAL" in steering.channel.read("unsteered")
    assert large.exists()


def test_the_interpreters_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    env = os.environ | LaunchSteering(tmp_path, Way.INSIDE, is_trial=False).env
    code = "import sys; print(any(name.startswith(('vramplan', 'torch')) for name in sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], env=env) == b"own\nFalse\n"
