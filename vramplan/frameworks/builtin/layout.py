"""The sizes of what the built-in engines allocate. The engines and their memory terms share it."""

import math
from dataclasses import dataclass

from vramplan.core import Job, Settings

# Chosen sizes. The engines allocate by them, so the memory terms are exact whatever they are.
PAGE_TOKENS = 32
HEAD_TILE_ROWS = 2048
UNMEASURED_PROMPT_TOKENS = 1024
FEWEST_BATCHED_TOKENS = 128
_SHARED_CONTEXTS = 4
_SHARED_CONTEXTS_MOST_TOKENS = 8192
# A prompt stays until its slowest sample ends, so more are held than the samples in flight need.
_STRAGGLER_FACTOR = 1.5


@dataclass(frozen=True)
class Chunks:
    """How much of an operation that could be huge is done at once."""

    attention_tokens: int
    head_elements: int
    sort_elements: int


# Small chunks stay in a CPU's cache and skip more of the causal mask; large ones fill a GPU.
CPU_CHUNKS = Chunks(attention_tokens=64, head_elements=2**20, sort_elements=2**19)
GPU_CHUNKS = Chunks(attention_tokens=1024, head_elements=2**25, sort_elements=2**25)


@dataclass(frozen=True)
class CacheLayout:
    """The three KV pools of generation."""

    sequences: int
    shared_tokens: int
    prompt_pages: int
    completion_pages: int
    page_readers: int
    """The most sequences that read one page of a prompt. Every page is padded to the most."""

    @property
    def tokens(self) -> int:
        return self.shared_tokens + PAGE_TOKENS * (self.prompt_pages + self.completion_pages)


def cache_layout(settings: Settings) -> CacheLayout:
    sequences, longest = settings.max_num_seqs, longest_prompt_tokens(settings)
    rows = min(sequences, math.ceil(_STRAGGLER_FACTOR * sequences / settings.rollout_n))
    pages_per_row = own_prompt_tokens(settings) / PAGE_TOKENS + 0.5
    return CacheLayout(
        sequences=sequences,
        shared_tokens=_shared_tokens(settings, longest),
        prompt_pages=math.ceil(max(rows * pages_per_row, longest / PAGE_TOKENS)),
        completion_pages=sequences * math.ceil(response_tokens(settings) / PAGE_TOKENS),
        page_readers=settings.rollout_n,
    )


def prefill_tokens(settings: Settings) -> int:
    """The largest prefill pass: a small batch or a small input cannot fill the token budget."""
    longest = longest_prompt_tokens(settings)
    most = min(settings.max_num_batched_tokens, settings.max_num_seqs * longest)
    if settings.input_rows:
        whole_input = settings.input_rows * own_prompt_tokens(settings)
        return min(most, math.ceil(settings.shared_prefix_length + whole_input))
    return most


def response_tokens(settings: Settings) -> int:
    """The longest completion: the job's cap, or a row's own."""
    return max(settings.max_response_length, settings.longest_response_length or 0)


def context_cache_tokens(job: Job) -> int:
    """What precompute and score keep between passes. Score keeps any one prompt as well."""
    settings, longest = job.settings, longest_sequence_tokens(job)
    prompt = math.ceil(settings.mean_prompt_length or longest / 2)
    own_tokens = 2 * (longest - settings.shared_prefix_length) if job.kind == "score" else 0
    return _shared_tokens(settings, prompt) + max(0, own_tokens)


def _shared_tokens(settings: Settings, longest_tokens: int) -> int:
    """Room for the prefix of all rows, and for a few contexts that only some rows have."""
    rest = max(PAGE_TOKENS, longest_tokens - settings.shared_prefix_length)
    contexts = max(rest, min(_SHARED_CONTEXTS * rest, _SHARED_CONTEXTS_MOST_TOKENS))
    return settings.shared_prefix_length + contexts


def longest_prompt_tokens(settings: Settings) -> int:
    unmeasured = settings.shared_prefix_length + UNMEASURED_PROMPT_TOKENS
    return max(settings.longest_prompt_length or unmeasured, int(settings.mean_prompt_length or 0))


def own_prompt_tokens(settings: Settings) -> float:
    """Tokens of an average prompt after the prefix that all rows share."""
    halfway = (longest_prompt_tokens(settings) + settings.shared_prefix_length) / 2
    return max(1, (settings.mean_prompt_length or halfway) - settings.shared_prefix_length)


def longest_sequence_tokens(job: Job) -> int:
    longest = job.settings.longest_length or job.settings.max_length
    return min(longest, job.settings.max_length) if job.applies("max_length") else longest


def row_tokens(job: Job) -> float:
    """Tokens that an average row passes through the model: its own prompt, and each answer."""
    settings = job.settings
    sequence = settings.mean_length or longest_sequence_tokens(job) / 2
    prompt = min(sequence, settings.mean_prompt_length or sequence / 2)
    answers = settings.mean_answers if job.kind == "score" else 2
    return max(1, prompt - settings.shared_prefix_length) + answers * (sequence - prompt)


def smaller(job: Job) -> Job | None:
    """The job with half the batch, to go on after running out of memory; None at the least."""
    settings = job.settings
    halved = {}
    if settings.max_num_batched_tokens > FEWEST_BATCHED_TOKENS:
        halved["max_num_batched_tokens"] = settings.max_num_batched_tokens // 2
    if job.kind == "generate" and settings.max_num_seqs > 1:
        halved["max_num_seqs"] = settings.max_num_seqs // 2
    return job.replace(**halved) if halved else None
