"""What differs between vLLM's releases, read in their `gpu_worker.py`, `config/` and runners."""

from dataclasses import dataclass

from vramplan.core import Hardware, Job
from vramplan.core.cards import Card
from vramplan.core.versions import Releases, release, version_of

RELEASES = Releases(known="0.24.0", oldest="0.11", newest="0.36")

Version = tuple[int, ...]

# The architectures that got the second model runner before all dense ones did, by release.
_SECOND_RUNNER_DENSE = {"qwen3": (0, 22), "llama": (0, 23), "mistral": (0, 23)}
_SECOND_RUNNER_MIXTURES = frozenset({"deepseek_v2", "qwen2_moe", "granitemoe"})
_LARGE_CARD_MIB = 70 * 1024
_LARGEST_CARD_MIB = 160 * 1024
_LONGEST_UNCHUNKED_TOKENS = 32768


@dataclass(frozen=True, kw_only=True)
class Release:
    """How one release treats one job."""

    version: Version
    is_v0: bool
    """The engine before V1, which by default takes a prompt in one pass."""
    has_second_runner: bool
    """Model Runner V2: its sampler copies fewer logits, and keeps a table for penalties."""
    samples_with_flashinfer: bool
    """The second runner does from Ampere on, at the price of one more copy of the logits."""
    is_extensible: bool
    """The utilization is only a cap, and the pool takes what is free after the warm-up."""
    counts_graphs: bool
    """Whether CUDA graphs come out of the budget."""

    @classmethod
    def of(cls, job: Job, hardware: Hardware) -> "Release":
        version, card = release(version_of(job, "vllm_version")), hardware.card
        has_second_runner = _has_second_runner(job, version)
        first_to_count = (0, 26) if card.backend == "rocm" else (0, 21)
        return cls(
            version=version,
            is_v0=version < ((0, 8) if card.bf16 else (0, 10, 2)),
            has_second_runner=has_second_runner,
            samples_with_flashinfer=has_second_runner and card.backend == "cuda" and card.bf16,
            # TRL switches it off; under other trainers the whole budget is the safe assumption.
            is_extensible=version >= (0, 34) and job.kind == "serve",
            counts_graphs=version >= ((0, 29) if has_second_runner else first_to_count),
        )

    @property
    def is_measured(self) -> bool:
        """Whether the start-up logs behind the sizes cover it."""
        return (0, 11) <= self.version < (0, 20)

    @property
    def counts_whole_device(self) -> bool:
        """Whether the context and other processes come out of the budget."""
        return self.version < ((0, 6, 5) if self.is_v0 else (0, 9, 1))

    @property
    def counts_all_growth(self) -> bool:
        """Whether the budget pays for all that the engine took, beyond what it profiled."""
        return self.version >= (0, 27)

    @property
    def checks_free_memory(self) -> bool:
        return not (self.is_v0 or self.counts_whole_device or self.is_extensible)

    @property
    def checks_state_blocks(self) -> bool:
        return self.version >= (0, 20)

    @property
    def frees_outside_window(self) -> bool:
        return self.version >= (0, 9, 1) and not self.is_v0

    @property
    def batches_in_flight(self) -> int:
        """Those that a sliding layer must have room for."""
        return 2 if self.version >= (0, 26) else 1

    @property
    def block_tokens(self) -> int:
        return 64 if self.version >= (0, 34) else 16

    @property
    def has_bitsandbytes(self) -> bool:
        return self.version < (0, 28)


def default_utilization(version: Version) -> float:
    return 1.0 if version >= (0, 34) else 0.92 if version >= (0, 20) else 0.9


def batch_defaults(job: Job, hardware: Hardware, *, is_server: bool) -> dict[str, int]:
    """`EngineArgs.get_batch_defaults`, for the API server or for `LLM()`."""
    vllm, card = Release.of(job, hardware), hardware.card
    if vllm.is_v0:
        context_tokens = job.settings.max_model_len or job.shape.max_positions or 0
        is_chunked = context_tokens > _LONGEST_UNCHUNKED_TOKENS
        chunk_tokens = 512 if vllm.version < (0, 6, 5) else 2048
        tokens = chunk_tokens if is_chunked else max(context_tokens, 2048)
        return {"max_num_seqs": 256, "max_num_batched_tokens": tokens}
    is_held_back = "A100" in card.name and vllm.version >= (0, 9)
    if card.usable_mib < _LARGE_CARD_MIB or is_held_back:
        return {"max_num_seqs": 256, "max_num_batched_tokens": 2048 if is_server else 8192}
    is_largest = card.usable_mib >= _LARGEST_CARD_MIB and vllm.version >= (0, 28)
    tokens = 8192 if is_server and not is_largest else 16384
    return {"max_num_seqs": 1024, "max_num_batched_tokens": tokens}


def is_hopper_or_later(card: Card) -> bool:
    """Whether it is a data-centre card since the H100. No other has either of these speeds."""
    return card.backend == "cuda" and (card.tflops >= 700 or card.bandwidth_gb_s >= 3000)


def _has_second_runner(job: Job, version: Version) -> bool:
    shape = job.shape
    if version >= (0, 29):
        return True
    if shape.experts:
        return version >= (0, 24) and shape.model_type in _SECOND_RUNNER_MIXTURES
    if version >= (0, 25):
        return shape.state is None
    is_quantised = (job.settings.quantization or shape.quantization) != "none"
    first = _SECOND_RUNNER_DENSE.get(shape.model_type)
    return first is not None and version >= ((0, 24) if is_quantised else first)
