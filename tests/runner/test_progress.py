from types import SimpleNamespace

from vramplan.core.job import Job
from vramplan.runner import progress
from vramplan.runner.dispatch import Tally


def test_the_bar_counts_neither_loading_nor_resumed_rows_in_its_rates(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    memory = SimpleNamespace(current_mib=[512, 2048])
    pool = SimpleNamespace(device_names=["cuda:0", "cuda:3"], memory=memory)
    tally = Tally(Job("generate", "any"), rows_left=40)
    with progress.Progress(tally, 100, pool) as bar:
        clock.now = 60
        bar.tick()
        tally.is_loading, tally.rows_left, tally.generated_tokens, clock.now = False, 30, 5000, 70
    shown = capsys.readouterr().err
    assert "60/100 rows, loading the model" in shown
    assert "70/100 rows, 500 tokens/s, 0:00:30 left" in shown
    assert "cuda:0 512 MiB, cuda:3 2.0 GiB" in shown
