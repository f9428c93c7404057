import pytest

from tests import launching
from vramplan.core.errors import CannotJudgeError, InputError
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.frameworks.vllm.startup import measurements_from_log
from vramplan.launch.scripts import read_script

QWEN = "Qwen/Qwen2.5-7B-Instruct"
JOB = Job(
    "serve", QWEN, rollout_tp_size=2, max_model_len=8192, kv_cache_dtype="fp8", enforce_eager=False
)
H100S = Hardware("H100-80GB", 4)
ARGUMENTS = f"non-default args: {{'model_tag': '{QWEN}', 'gpu_memory_utilization': 0.85}}\n"
ENGINE = (
    f"(EngineCore pid=2) INFO Initializing a V1 LLM engine (v0.24.0) with config: model='{QWEN}', "
    "speculative_config=None, dtype=torch.bfloat16, max_seq_len=4096, tensor_parallel_size=2, "
    "pipeline_parallel_size=1, quantization=None, enforce_eager=True, kv_cache_dtype=auto\n"
)
POOL = "\x1b[0;36m(Worker_TP0 pid=3)\x1b[0;0m INFO Available KV cache memory: 57.25 GiB\n"
ADVICE = (
    "device (78.6/79.19 GiB) on startup. Desired GPU memory utilization is (0.85, 67.31 GiB).\n"
)


@pytest.fixture
def written(tmp_path):
    def write(text, name="file"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_the_command_to_paste_reads_back_as_the_same_job(written):
    text = launching.launch_text(JOB, H100S)
    assert "--data-parallel-size 2" in text
    assert "--no-enforce-eager" in text
    reading, _ = read_script(written(text), {})
    assert (reading.model, reading.gpu_count) == (QWEN, 4)
    assert Job("serve", QWEN, **reading.settings).to_dict() == JOB.to_dict()


def test_flags_as_people_write_them_win_over_a_config_file(written):
    written("max-num-seqs: 64\ntensor-parallel-size: 8\nenable-lora: true\n", "serve.yaml")
    script = "vllm serve m --config serve.yaml -tp 2 --max_model_len=32K --port $PORT $MORE &"
    reading, _ = read_script(written(script), {})
    assert not reading.unresolved
    assert (
        reading.settings.items()
        >= {"rollout_tp_size": 2, "max_model_len": 32768, "max_num_seqs": 64}.items()
    )
    assert reading.unmodelled == ["--enable-lora=True"]


def test_an_unknown_value_is_named_and_pipelines_are_not_judged(written):
    reading, _ = read_script(written("vllm serve $M --gpu-memory-utilization $U"), {})
    assert reading.unresolved.keys() == {"model", "vllm_gpu_memory_utilization"}
    with pytest.raises(CannotJudgeError, match="pipeline"):
        read_script(written("vllm serve m -pp 2"), {})


def test_a_trial_is_proved_by_its_own_name_and_a_server_that_came_up(written, tmp_path):
    name = launching.trial_overrides(JOB, H100S, tmp_path)[-1]
    ready, named = "INFO:     Application startup complete.\n", f"served_model_name={name},\n"
    assert launching.trial_doubt(JOB, written(named + ready), tmp_path) is None
    assert "came up" in launching.trial_doubt(JOB, written(named), tmp_path)
    assert '"$@"' in launching.trial_doubt(JOB, written(ready), tmp_path)


def test_each_start_up_in_a_log_is_a_measurement(written):
    first = ARGUMENTS + ENGINE + POOL + POOL + ADVICE
    log = written(first + first.replace("57.25", "50.00"))
    one, two = measurements_from_log(log)
    assert (one.kv_cache_mib, two.kv_cache_mib) == (57.25 * 1024, 50 * 1024)
    assert (one.hardware.card.name[:4], one.hardware.gpu_count, one.stack) == (
        "H100",
        2,
        {"vllm": "0.24.0"},
    )
    settings = one.job().settings
    assert (settings.vllm_gpu_memory_utilization, settings.max_model_len) == (0.85, 4096)
    assert (settings.enforce_eager, settings.dtype) == (True, "bfloat16")


@pytest.mark.parametrize(
    ("text", "way_out"),
    [
        (ARGUMENTS + ENGINE, "VLLM_LOGGING_LEVEL"),
        (POOL, "--model"),
        (ENGINE + POOL, "--set gpu_memory_utilization"),
        (ARGUMENTS + ENGINE + POOL, "--gpu"),
    ],
)
def test_what_a_log_does_not_say_is_asked_for(written, text, way_out):
    with pytest.raises(InputError, match=way_out):
        measurements_from_log(written(text))


def test_what_the_user_gives_fills_the_gaps(written):
    given = {"card": "A100-80GB", "model": QWEN, "settings": {"gpu_memory_utilization": "0.9"}}
    (measurement,) = measurements_from_log(written(POOL), **given)
    assert measurement.settings["vllm_gpu_memory_utilization"] == 0.9
    assert measurement.settings["max_num_seqs"] == 256


def test_the_pool_after_the_warm_up_replaces_the_first_estimate(written):
    arguments = f"non-default args: {{'model_tag': '{QWEN}'}}\n"
    warm = (
        "INFO Memory after warmup: 60.10 GiB free, 0.50 GiB committed to the KV cache, 1.20 GiB "
        "kept for transient activations (1.10 GiB allocated at peak, 1.20 GiB of torch reservation "
        "growth); 33353 KV cache blocks (58.37 GiB) fit within the requested 79.19 GiB.\n"
    )
    log = written(arguments + ENGINE.replace("0.24.0", "0.34.0") + POOL + warm)
    (measurement,) = measurements_from_log(log, "H100-80GB")
    assert measurement.kv_cache_mib == 58.37 * 1024
    assert measurement.settings["vllm_gpu_memory_utilization"] == 1
