import json

import datasets
import pytest
import trl

from vramplan import Job, handoff, inputs
from vramplan.core.work import RowError
from vramplan.engine import load_engine


@pytest.fixture(scope="package", autouse=True)
def datasets_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        yield


@pytest.fixture(scope="package")
def config(tmp_path_factory):
    """A `DPOConfig` for three quick steps in fp32."""

    def build(**changes):
        settings = {
            "output_dir": str(tmp_path_factory.mktemp("trained")),
            "use_cpu": True,
            "bf16": False,
            "max_length": 96,
            "max_steps": 3,
            "per_device_train_batch_size": 4,
            "learning_rate": 1e-3,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        return trl.DPOConfig(**settings | changes)

    return build


@pytest.fixture(scope="package")
def precompute(tmp_path_factory, tiny_model):
    """A precompute folder from the real engine, without the runner's processes."""

    def build(train, evaluation=None, model=tiny_model, **settings):
        job = Job("precompute", model, **{"max_length": 96, "dtype": "float32"} | settings)
        engine, folder = load_engine(job, ["cpu"]), tmp_path_factory.mktemp("refs [a]")
        for name, rows in {"train": train, "eval": evaluation}.items():
            if rows:
                path = tmp_path_factory.mktemp("input") / "pairs.jsonl"
                path.write_text("\n".join(map(json.dumps, rows)))
                table = inputs.open_table(path)
                results = _score(engine, job, table)
                handoff.write_split(folder / f"{name}.parquet", table, results.copy)
        handoff.write_provenance(folder, job)
        return folder

    return build


def _score(engine, job, table):
    results = []
    for _, request in inputs.encode_rows(job, table):
        (results.append if isinstance(request, RowError) else engine.submit)(request)
    while not engine.idle:
        results += engine.step()
    return sorted(results, key=lambda result: result.row)
