"""The wordings of failures, and the frames of a traceback that tell its stage."""

import re
from dataclasses import dataclass

NUMBER = r"\d{1,9}(?:\.\d{1,30})?"


@dataclass(frozen=True)
class Wording:
    """One way in which a log reports a failure of `kind`."""

    kind: str
    phrase: str
    """Every match holds it, so that a block without it is skipped unread."""
    pattern: str = ""
    """What the line must match, where the phrase is not enough."""

    def search(self, text: str) -> re.Match[str] | None:
        pattern = self.pattern or re.escape(self.phrase)
        return re.search(pattern, text) if self.phrase in text else None


MEMORY_FAILURES = (
    Wording(
        "startup_refusal",
        "on startup is less than",
        rf"Free memory on device (?:\S+ )?\((?P<free>{NUMBER})/(?P<total>{NUMBER}) GiB\) on "
        rf"startup is less than desired GPU memory utilization \((?P<asked>{NUMBER}),",
    ),
    Wording("empty_kv_pool", "No available memory for the cache blocks"),
    Wording("empty_kv_pool", "Not enough memory. Please try to increase --mem-fraction-static"),
    Wording(
        "too_few_state_blocks",
        "Mamba cache blocks",
        r"max_num_seqs \((?P<sequences>\d+)\) exceeds available Mamba cache blocks "
        r"\((?P<blocks>\d+)",
    ),
    Wording("weights_do_not_fit", "Some modules are dispatched on the CPU or the disk"),
    Wording("wakeup_oom", "torch_memory_saver", r"\.cpp\] CUresult error: 2 \(out of memory\)"),
    Wording("device_oom", "Out of memory even after retracting all other requests"),
    Wording(
        "context_too_long",
        "max seq len (",
        rf"max seq len \((?P<length>\d+)\)(?:, \((?P<need>{NUMBER}) GiB KV cache is needed"
        rf".{{0,80}}?KV cache memory \((?P<free>{NUMBER}) GiB\)"
        r"| is larger than the maximum number of tokens)",
    ),
    Wording("warmup_oom", "ut of memory", r"out of memory occurred when warming up"),
    Wording(
        "wakeup_oom", "ut of memory", r"(?:CUDA|HIP) Error: out of memory at \S*cumem_allocator"
    ),
    Wording(
        "device_oom",
        "ut of memory",
        r"(?:CUDA|HIP) out of memory\. Tried to allocate"
        r"|(?:Error|error|failure(?: 2)?):? '?(?:CUDA |HIP |Triton Error \[CUDA\]: )?"
        r"(?:error: )?out of memory|\[CUDA\]: out of memory",
    ),
    Wording("device_oom", "MemoryError", r"torch\.(?:cuda\.)?OutOfMemoryError: \w"),
    Wording("host_oom", "MemoryError", r"ray\.exceptions\.OutOfMemoryError: \w"),
    Wording("device_oom", "_STATUS_ALLOC_FAILED"),
    Wording("host_oom", "killed due to the node running low on memory"),
    Wording("host_oom", "memory pressure (OOM)"),
    Wording("host_oom", "kill event", r"Detected \d+ oom[-_]kill event"),
    Wording("host_oom", "ut of memory", r"[Oo]ut of memory: Kill(?:ed)? process"),
    Wording("host_oom", "Out Of Memory", r"task \d+: Out Of Memory"),
    Wording("host_oom", "OOMKilled", r"OOMKilled(?!\W{1,3}false)"),
    Wording(
        "host_allocation",
        "allocate memory",
        r"DefaultCPUAllocator: can't allocate memory"
        r"|(?:Error|Errno 12\]).{0,200}Cannot allocate memory",
    ),
    Wording("host_allocation", "CPUAllocator: not enough memory"),
    Wording("host_allocation", "MemoryError", r"(?:^|[\s._])(?:Array)?MemoryError(?::|$)"),
    Wording("host_allocation", "std::bad_alloc"),
)
"""Where one error is raised from another, the earlier entry here is the better account."""

OTHER_FAILURES = (
    Wording(
        "length_above_model",
        "User-specified max_model_len",
        r"User-specified max_model_len \(\d+\) is greater",
    ),
    Wording("neighbour", "Error in memory profiling"),
    Wording("neighbour", "Memory usage increased after sleeping"),
    Wording("shared_memory", "insufficient shared memory"),
    Wording("shared_memory", "out of shared memory"),
    Wording("time_limit", "DUE TO TIME LIMIT"),
    Wording("disk_full", "No space left on device"),
    Wording("disk_full", "Disk quota exceeded"),
)

_NO_SAMPLE = r"(?i)^(?!\[(?:prompt|response)\]).*?out of memory"  # verl prints samples so.
UNKNOWN_MEMORY = tuple(
    Wording("unknown_memory", phrase, _NO_SAMPLE)
    for phrase in ("ut of memory", "ut Of Memory", "OUT OF MEMORY")
)
"""Shown where nothing else explains the log."""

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
    ("checkpoint", r"save_checkpoint|save_model|save_pretrained|_save_optimizer"),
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
    found = ((wording.kind, wording.search(line)) for wording in wordings)
    return next(((kind, match) for kind, match in found if match), None)


def is_memory_failure(line: str) -> bool:
    """Whether the line proves that device or host memory ran out. A bare `Killed` does not."""
    return match_failure(line, MEMORY_FAILURES) is not None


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
