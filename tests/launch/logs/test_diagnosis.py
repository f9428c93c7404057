"""Messages are worded as in the sources of vLLM 0.24, torch, Ray and Slurm."""

import gzip
import tracemalloc

import pytest

from vramplan.launch.logs import diagnose, is_memory_failure, stream

UTILIZATION = "vllm_gpu_memory_utilization"
RAY = "\x1b[36m(WorkerDict pid=812, ip=10.0.0.2)\x1b[0m "
STEP = "\x1b[36m(TaskRunner pid=7)\x1b[0m step:{} - timing_s/step:88 - a:1\n"
REFUSAL = (
    "ValueError: Free memory on device cuda:0 (26.31/39.49 GiB) on startup is less than desired "
    "GPU memory utilization (0.7, 27.64 GiB). Decrease GPU memory utilization."
)
TORCH = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 4.64 GiB. GPU 0 has a total "
    "capacity of 39.49 GiB of which 1.02 GiB is free."
)
WAKE = "CUDA Error: out of memory at /workspace/csrc/cumem_allocator.cpp:62"
CONTEXT = (
    "ValueError: To serve at least one request with the model's max seq len (32768), (1.75 GiB KV "
    "cache is needed, which is larger than the available KV cache memory (0.50 GiB). Based on the "
    "available memory, the estimated maximum model length is 9344."
)
WARM_UP = (
    "RuntimeError: CUDA out of memory occurred when warming up sampler with 1024 dummy requests."
)
RAY_KILL = "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory."
SLURM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=81.batch."
CPU = "RuntimeError: [enforce fail at alloc_cpu.cpp:127] DefaultCPUAllocator: can't allocate memory"


def traceback(*functions, error, package="verl"):
    frames = [f'  File "/env/{package}/x.py", line 9, in {name}\n    call()' for name in functions]
    return "\n".join(["Traceback (most recent call last):", *frames, error])


@pytest.fixture
def explained(tmp_path):
    def run(text, steps=3, prefix=RAY):
        path = tmp_path / "run.log"
        lines = "".join(f"{prefix}{line}\n" for line in text.splitlines())
        path.write_text("".join(STEP.format(n + 1) for n in range(steps)) + lines)
        return diagnose(path)

    return run


@pytest.mark.parametrize(
    ("text", "kind", "stage", "first_change"),
    [
        (REFUSAL, "startup_refusal", "startup", (UTILIZATION, "lower")),
        (WAKE, "wakeup_oom", "wake_up", (UTILIZATION, "lower")),
        (
            "ValueError: No available memory for the cache blocks.",
            "empty_kv_pool",
            "startup",
            (UTILIZATION, "raise"),
        ),
        (CONTEXT, "context_too_long", "startup", (UTILIZATION, "raise")),
        (f"{TORCH}\n\n{WARM_UP}", "warmup_oom", "startup", ("max_num_seqs", "lower")),
        (RAY_KILL, "host_oom", None, ("parameter_offload", "off")),
        (SLURM_KILL, "host_oom", None, ("parameter_offload", "off")),
        (CPU, "host_allocation", None, ("parameter_offload", "off")),
        (traceback("load_model", error=WAKE), "device_oom", "startup", ("gpu_count", "raise")),
    ],
)
def test_each_failure_of_memory_gets_its_direction(explained, text, kind, stage, first_change):
    found = explained(text)
    assert (found.kind, found.stage, found.memory, found.steps) == (kind, stage, True, 3)
    assert (found.changes[0].setting, found.changes[0].direction) == first_change
    assert is_memory_failure(RAY + text.splitlines()[-1])


@pytest.mark.parametrize(
    ("functions", "stage", "key"),
    [
        (["fit", "update_actor", "backward"], "update", "actor.ppo_micro_batch_size_per_gpu"),
        (
            ["_update_critic", "train_batch", "backward"],
            "critic",
            "critic.ppo_micro_batch_size_per_gpu",
        ),
        (["update_actor", "optimizer_step", "_init_group"], "optimizer_step", "gpu_count"),
        (
            ["compute_log_prob", "infer_batch"],
            "log_prob",
            "rollout.log_prob_micro_batch_size_per_gpu",
        ),
        (["generate_sequences", "update_weights"], "weight_sync", "rollout.gpu_memory_utilization"),
        (["execute_model", "forward"], "rollout", "rollout.gpu_memory_utilization"),
    ],
)
def test_the_traceback_tells_the_stage_and_the_key(explained, functions, stage, key):
    found = explained(traceback(*functions, error=TORCH))
    assert found.stage == stage
    assert found.changes[0].key.endswith(key)
    assert found.evidence == TORCH


def test_advice_is_in_the_spelling_of_the_framework(explained):
    log = traceback("training_step", error=TORCH, package="trl")
    found = explained(log, steps=0, prefix="[rank1]: ")
    assert found.changes[0].key == "per_device_train_batch_size"


def test_the_figures_in_a_message_become_a_value_to_try(explained):
    assert explained(REFUSAL).changes[0].detail == "from 0.7 to 0.64 or less"
    assert "9344 would fit" in explained(CONTEXT).changes[1].detail


def test_the_first_failure_of_memory_wins_over_what_follows_from_it(explained):
    found = explained(f"{WAKE}\n{TORCH}\nray.exceptions.ActorDiedError: SIGKILL")
    assert (found.kind, found.line) == ("wakeup_oom", 4)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("KeyError: 'reward'\nRuntimeError: Engine core initialization failed.", "error"),
        (
            "ValueError: User-specified max_model_len (9000) is greater than the derived",
            "length_above_model",
        ),
        ("AssertionError: Error in memory profiling. Initial free memory 3 GiB", "neighbour"),
        ("slurmstepd: error: *** JOB 8 CANCELLED AT 12:00 DUE TO TIME LIMIT ***", "time_limit"),
        ("run.sh: line 9: 4242 Killed  python3 -m verl.trainer.main_ppo", "killed"),
        (
            "Free memory on device (38.9/39.49 GiB) on startup. Desired GPU memory utilization is",
            "none",
        ),
        ("[prompt] Why do I get CUDA out of memory, or a MemoryError in Python?", "none"),
        (f"ZeroDivisionError: in a reward\n{STEP.format(4)}{STEP.format(5)}", "none"),
    ],
)
def test_other_endings_are_not_called_memory(explained, text, kind):
    found = explained(text)
    assert (found.kind, found.memory) == (kind, False)
    assert not any(map(is_memory_failure, text.splitlines()))
    assert kind != "error" or found.evidence == "KeyError: 'reward'"


@pytest.mark.parametrize("block_bytes", [50, 200, 333])
def test_the_answer_does_not_depend_on_where_blocks_end(explained, monkeypatch, block_bytes):
    log = traceback("update_actor", "forward", "backward", error=TORCH)
    whole = explained(log)
    monkeypatch.setattr(stream, "BLOCK_BYTES", block_bytes)
    assert explained(log) == whole


def test_many_near_misses_do_not_hide_the_failure(explained):
    assert explained("The model ran out of memory, said the answer.\n" * 5000 + WAKE).line == 5004


def test_rays_guess_at_a_dead_worker_yields_to_a_real_error(explained):
    guess = (
        "There are some potential root causes. (1) The process is killed by SIGKILL by OOM killer"
    )
    assert explained(guess).kind == "killed"
    assert explained(f"KeyError: 'reward'\n{guess}").evidence == "KeyError: 'reward'"


def test_a_large_log_is_streamed(tmp_path):
    path = tmp_path / "run.log.gz"
    with gzip.open(path, "wb", compresslevel=1) as file:
        for _ in range(64):
            file.write(b"\xff progress\r" * 90_000)
        file.write(WAKE.encode())
    tracemalloc.start()
    found = diagnose(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.kind, found.evidence) == ("wakeup_oom", WAKE)
    assert peak_bytes < 10 * stream.BLOCK_BYTES
