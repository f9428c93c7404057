from contextlib import closing

import pytest

from tests.tiny import save_tiny_model
from vramplan.core.job import Job
from vramplan.core.work import PairLogps, PairRequest
from vramplan.devices import local_hardware
from vramplan.runner.dispatch import Dispatcher, Tally
from vramplan.runner.local import LocalPool

pytestmark = pytest.mark.slow


def test_a_worker_that_passes_the_cap_is_stopped_and_comes_back_smaller(tmp_path, caplog):
    # A pass holds three activations of tokens x 2**14 floats: 768 MiB, and then half of that.
    model = save_tiny_model(tmp_path, intermediate_size=2**14, hidden_size=16, num_hidden_layers=2)
    job = Job("precompute", model, max_num_batched_tokens=4096, max_length=512)
    pairs = [PairRequest(row, [3 + row] * 200, [5] * 150, [6] * 150) for row in range(8)]
    hardware = local_hardware("cpu", memory_mib=1000)
    results, tally = [], Tally(job, len(pairs))
    with closing(LocalPool(hardware)) as pool:
        Dispatcher(pool, tally, results.extend).run(iter(pairs), lambda: None)
    assert "passed the memory cap" in caplog.text
    assert tally.job.settings.max_num_batched_tokens < 4096
    assert sorted(one.row for one in results if isinstance(one, PairLogps)) == list(range(8))
