"""The wordings of failures, and the frames of a traceback that tell its stage."""

import re
from dataclasses import dataclass

NUMBER = r"\d{1,9}(?:\.\d{1,30})?"


@dataclass(frozen=True)
class Wording:
    kind: str
    phrase: bytes
    """Every match holds it, so that a block without it is skipped unread."""
    pattern: re.Pattern[str]


def _wording(kind: str, phrase: str, pattern: str | None = None) -> Wording:
    return Wording(kind, phrase.encode(), re.compile(pattern or re.escape(phrase)))


MEMORY_FAILURES = (
    _wording(
        "startup_refusal",
        "on startup is less than",
        rf"Free memory on device (?:\S+ )?\((?P<free>{NUMBER})/(?P<total>{NUMBER}) GiB\) on "
        rf"startup is less than desired GPU memory utilization \((?P<asked>{NUMBER}),",
    ),
    _wording("empty_kv_pool", "No available memory for the cache blocks"),
    _wording(
        "context_too_long",
        "max seq len (",
        rf"max seq len \((?P<length>\d+)\)(?:, \((?P<need>{NUMBER}) GiB KV cache is needed"
        rf".{{0,80}}?KV cache memory \((?P<free>{NUMBER}) GiB\)"
        r"| is larger than the maximum number of tokens)",
    ),
    _wording("warmup_oom", "ut of memory", r"out of memory occurred when warming up"),
    _wording(
        "wakeup_oom", "ut of memory", r"(?:CUDA|HIP) Error: out of memory at \S*cumem_allocator"
    ),
    _wording(
        "device_oom",
        "ut of memory",
        r"(?:CUDA|HIP) out of memory\. Tried to allocate"
        r"|(?:Error|error|failure(?: 2)?):? '?(?:CUDA |HIP |Triton Error \[CUDA\]: )?"
        r"(?:error: )?out of memory|\[CUDA\]: out of memory",
    ),
    _wording("device_oom", "MemoryError", r"torch\.(?:cuda\.)?OutOfMemoryError: \w"),
    _wording("host_oom", "MemoryError", r"ray\.exceptions\.OutOfMemoryError: \w"),
    _wording("device_oom", "_STATUS_ALLOC_FAILED"),
    _wording("host_oom", "killed due to the node running low on memory"),
    _wording("host_oom", "memory pressure (OOM)"),
    _wording("host_oom", "kill event", r"Detected \d+ oom[-_]kill event"),
    _wording("host_oom", "ut of memory", r"[Oo]ut of memory: Kill(?:ed)? process"),
    _wording("host_oom", "Out Of Memory", r"task \d+: Out Of Memory"),
    _wording("host_oom", "OOMKilled", r"OOMKilled(?!\W{1,3}false)"),
    _wording(
        "host_allocation",
        "allocate memory",
        r"DefaultCPUAllocator: can't allocate memory"
        r"|(?:Error|Errno 12\]).{0,200}Cannot allocate memory",
    ),
    _wording("host_allocation", "CPUAllocator: not enough memory"),
    _wording("host_allocation", "MemoryError", r"(?:^|[\s._])(?:Array)?MemoryError(?::|$)"),
    _wording("host_allocation", "std::bad_alloc"),
)
"""Where one error is raised from another, the earlier entry here is the better account."""

OTHER_FAILURES = (
    _wording(
        "length_above_model",
        "User-specified max_model_len",
        r"User-specified max_model_len \(\d+\) is greater",
    ),
    _wording("neighbour", "Error in memory profiling"),
    _wording("neighbour", "Memory usage increased after sleeping"),
    _wording("shared_memory", "insufficient shared memory"),
    _wording("shared_memory", "out of shared memory"),
    _wording("time_limit", "DUE TO TIME LIMIT"),
)

KILLED = re.compile(r"\bKilled\b|SIGKILL|exit ?code\s*:?\s*(?:137|-9)\b|signal 9\b")
EXCEPTION = re.compile(
    r"(?:^|[\s\]])((?:\w{1,40}\.){0,8}[A-Z]\w{0,60}(?:Error|Exception)(?::.*|$))"
)
CHATTER = re.compile(r"\b(?:INFO|DEBUG|WARNING)\b")
CONSEQUENCE = re.compile(
    r"ChildFailedError|CalledProcessError|RayTaskError|EngineDeadError|ActorDiedError"
    r"|Engine core initialization failed|BrokenPipeError|some potential root causes"
)
"""Errors that only report that another process failed."""

_FRAME = re.compile(r'File "[^"\n]{0,400}", line \d+, in (\w+)|ray::\w+\.(\w+)\(\)')
_STAGE_OF_FUNCTION = (
    (
        "weight_sync",
        r"update_weights|wake_up|rollout_mode|get_per_tensor_param|summon|collect_lora",
    ),
    ("optimizer_step", r"^optimizer_step$|^_init_group$|_tensor_adamw?$"),
    ("critic", r"update_critic|compute_values"),
    ("update", r"update_actor|update_policy"),
    ("log_prob", r"compute_(ref_|old_)?log_prob|precompute_ref|get_(reference_policy_)?logprobs"),
    ("checkpoint", r"save_checkpoint|save_model"),
    ("validation", r"^_?validate$|evaluation_loop"),
    ("startup", r"init_model|init_workers|load_model|from_pretrained|profile_run|capture_model"),
    ("startup", r"initialize_(kv_cache|from_config)|determine_available_memory|launch_server"),
    ("rollout", r"generate_sequences|execute_model|^_?generate(_|$)|sample_tokens"),
)
# The actor and the critic share these, so they count only where no other frame tells.
_STAGE_OF_SHARED_FUNCTION = (
    ("update", r"train_(mini_)?batch|training_step|compute_loss|_inner_training_loop|^backward$"),
    ("log_prob", r"infer_batch"),
)


def match_failure(line: str, wordings: tuple[Wording, ...]) -> tuple[str, re.Match[str]] | None:
    found = ((wording.kind, wording.pattern.search(line)) for wording in wordings)
    return next(((kind, match) for kind, match in found if match), None)


def is_memory_failure(line: str) -> bool:
    """Whether the line proves that device or host memory ran out. A bare `Killed` does not."""
    raw = line.encode(errors="replace")
    return any(each.phrase in raw and each.pattern.search(line) for each in MEMORY_FAILURES)


def stage_of(before: str, after: str) -> str | None:
    """From the frames nearest to a failure: those before it, else those after it."""
    for text, order in ((before, -1), (after, 1)):
        functions = [in_file or in_ray for in_file, in_ray in _FRAME.findall(text)][::order]
        for table in (_STAGE_OF_FUNCTION, _STAGE_OF_SHARED_FUNCTION):
            for function in functions:
                for stage, pattern in table:
                    if re.search(pattern, function):
                        return stage
    return None
