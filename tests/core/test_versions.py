"""A version is an input, and what format 1 stored keeps its meaning."""

from pathlib import Path

import pytest

from vramplan import Hardware, Job, Measurement, Plan, Predictor
from vramplan.core import store, versions
from vramplan.predictor.tables import measurements_from_tables

SAMPLES = Path(__file__).parents[1] / "samples"
QWEN, H100S = "Qwen/Qwen2.5-7B-Instruct", Hardware("H100-80GB", 8)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def as_pip_would(package, version):
        folder = tmp_path / f"{package}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)
        versions.installed.cache_clear()

    yield as_pip_would
    versions.installed.cache_clear()


def stages(job):
    return Predictor.load().predict(job, H100S).stages


def test_typing_vllms_default_version_changes_nothing():
    assert stages(Job("grpo", QWEN, vllm_version="0.18.0")) == stages(Job("grpo", QWEN))


def test_the_user_wins_over_the_file_and_that_over_what_is_installed(cli, install, tmp_path):
    script = tmp_path / "train.sh"
    plain = f"python -m verl.trainer.main_ppo actor_rollout_ref.model.path={QWEN}"
    newer = f"{plain} actor_rollout_ref.actor.fsdp_config.use_no_sync_for_gradient_accumulation=0"

    def used(text, *options):
        script.write_text(text)
        return tuple(
            cli("check", script, "--gpu", "H200", "--json", *options)
            .json["versions"]["verl"]
            .values()
        )

    assert used(plain) == ("0.9.1", "known")
    install("verl", "0.9.0")
    assert used(plain) == ("0.9.0", "installed")
    assert used(newer) == ("0.9.1", "file")
    assert used(newer, "--set", "verl_version=0.10.0.dev") == ("0.10.0.dev0", "user")


def test_a_release_that_is_not_modelled_is_named_and_bounded():
    predictor, job = Predictor.load(), Job("sft", QWEN, lora_rank=8, max_length=2048)
    current, older = (predictor.predict(job.replace(trl_version=v), H100S) for v in ("1.20", "0.7"))
    assert "trl 0.7.0 is outside the modelled releases" in older.notes[0]
    assert older.peak_mib > current.peak_mib + 10_000


def test_a_measurement_means_the_same_beside_other_packages(install):
    measured = Measurement.of(Job("grpo", QWEN), H100S, "within_margin")
    before = stages(measured.job())
    install("verl", "0.9.0")
    assert stages(measured.job()) == before != stages(Job("grpo", QWEN))


def test_a_plan_that_relied_on_the_stand_in_keeps_its_stages(tmp_path):
    plan = Plan.load(SAMPLES / "plan-v1-verl.yaml")
    plan.save(tmp_path / "again.yaml")

    terms = Predictor.load().predict(plan.tuned_job, H100S).terms
    assert terms.keys() == plan.best.prediction.stages.keys()
    for update in (terms["update"], plan.best.prediction.terms["update"]):
        assert update["unsharded_gradients"] > 10_000
    assert Plan.load(tmp_path / "again.yaml") == plan


def test_in_format_2_vllms_version_stands_in_for_nothing(tmp_path):
    text = (SAMPLES / "plan-v1-verl.yaml").read_text().replace("version: 1", "version: 2", 1)
    (tmp_path / "plan.yaml").write_text(text)
    assert "verl_version" not in Plan.load(tmp_path / "plan.yaml").settings


def test_measurements_of_format_1_keep_their_meaning_and_their_ids(install):
    install("verl", "0.10.0.dev0")
    stored = store.read_export(SAMPLES / "measurements-v1-verl.jsonl")

    used = [(m.job().settings.verl_version, m.job().settings.vllm_version) for m in stored]

    assert used == [("0.9.0", "0.18.0"), ("0.9.1", "0.24.0")]
    assert list(map(store.identify, stored)) == ["4b28bc5b9654", "a6922ff3b912"]


def test_the_samples_of_format_2_open():
    (measured,) = store.read_export(SAMPLES / "measurements-v2.jsonl")
    job = Plan.load(SAMPLES / "plan-v2.yaml").tuned_job
    fitted = Predictor.load(SAMPLES / "fit-v2.json").predict(Job("sft", QWEN), H100S)

    assert measured.job().settings.verl_version == job.settings.verl_version == "0.9.0"
    assert fitted.terms["training"]["residual"] == 50


def test_the_plan_of_format_3_opens_with_its_speeds():
    plan = Plan.load(SAMPLES / "plan-v3.yaml")
    assert plan.from_script
    assert (plan.trials[0].rate, plan.trials[0].run_seconds) == (4352.7, 3664.0)


def test_an_old_table_of_results_keeps_its_meaning_and_is_not_learned_twice(cli, tmp_path):
    table = tmp_path / "runs.csv"
    table.write_text(
        f"algorithm,model,device,gpu_count,vllm_version,peak_mib\ngrpo,{QWEN},H100-80GB,8,0.18.0,7e4\n"
    )
    store.merge(store.read_export(SAMPLES / "measurements-v1-verl.jsonl"))
    (imported,) = measurements_from_tables(table)

    assert imported.job().settings.verl_version == "0.9.0"
    assert cli("learn", table, "--json").json["added"] == 0
