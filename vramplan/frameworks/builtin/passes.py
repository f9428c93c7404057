"""What one pass of a built-in engine holds at its peak, in bytes, beside weights and KV cache."""

from vramplan.core import Job, Terms
from vramplan.frameworks.builtin import layout
from vramplan.frameworks.builtin.layout import PAGE_TOKENS
from vramplan.memory.layers import logits_bytes, plain_layer
from vramplan.memory.weights import FP32

# Sorting: the weights and their sorted copy, int64 indices, the running sums, and a workspace.
_SORT_BYTES = 28


def is_reward_model(job: Job) -> bool:
    return job.kind == "score" and job.settings.rubric is None


class Passes:
    """The stages of one job, on one worker."""

    def __init__(self, job: Job, is_cpu: bool, element_bytes: int) -> None:
        self._job, self._shape, self._settings = job, job.shape, job.settings
        self._is_cpu = is_cpu
        self._chunks = layout.CPU_CHUNKS if is_cpu else layout.GPU_CHUNKS
        self._element_bytes = element_bytes
        self._head_rows = max(1, self._chunks.head_elements // job.shape.vocab_size)
        self.kv_token_bytes = job.shape.kv_elements_per_token() * element_bytes

    def stages(self, is_packed: bool) -> dict[str, Terms]:
        if self._job.kind != "generate":
            return self._precompute() if is_packed else self._plain_precompute()
        return self._generate() if is_packed else self._plain_generate()

    def _generate(self) -> dict[str, Terms]:
        cache = layout.cache_layout(self._settings)
        longest = layout.longest_prompt_tokens(self._settings)
        tokens = layout.prefill_tokens(self._settings)
        return {"prefill": self._prefill(tokens, longest), "decode": self._decode(cache)}

    def _precompute(self) -> dict[str, Terms]:
        longest = layout.longest_sequence_tokens(self._job)
        is_pair = self._job.kind == "precompute"  # Only its answers must share a pass.
        least_tokens = longest + is_pair * (longest - self._settings.shared_prefix_length)
        tokens = max(self._settings.max_num_batched_tokens, least_tokens)
        hidden_bytes = tokens * self._shape.hidden_size * self._element_bytes
        head_output = (
            0 if is_reward_model(self._job) else self._logits(min(tokens, self._head_rows))
        )
        return {
            "forward": self._prefill(tokens, longest),
            "output head": {"hidden states": hidden_bytes, "logits": head_output},
        }

    def _plain_generate(self) -> dict[str, Terms]:
        sequences = self._settings.max_num_seqs
        length = layout.longest_prompt_tokens(self._settings) + layout.response_tokens(
            self._settings
        )
        logits = {"logits": 2 * self._logits(sequences) + self._sampling_extras(sequences)}
        return {"prefill": self._plain_forward(sequences, length) | logits}

    def _plain_precompute(self) -> dict[str, Terms]:
        length = layout.longest_sequence_tokens(self._job)
        chunk_rows = min(length, self._head_rows)
        head_output = logits_bytes(self._shape, length, self._element_bytes)
        head = {"output head": {"logits": head_output + 2 * self._logits(chunk_rows)}}
        return {"forward": self._plain_forward(1, length)} | (
            {} if is_reward_model(self._job) else head
        )

    def _activations(self, tokens: int) -> float:
        return tokens * plain_layer(self._shape, self._element_bytes).inference_peak

    def _prefill(self, tokens: int, longest: int) -> Terms:
        shape = self._shape
        queries = min(tokens, self._chunks.attention_tokens)
        keys = longest + queries
        mask_bytes = 2 + self._element_bytes
        score_bytes = shape.attention_softcap * shape.attention_heads * 2 * FP32
        # Read from the pools, joined to the pass's own, and picked for a block.
        gathered_bytes = 3 * keys * self.kv_token_bytes / shape.attention_layers
        return {
            "activations": self._activations(tokens),
            "attention": queries * keys * (mask_bytes + score_bytes) + gathered_bytes,
        }

    def _decode(self, cache: layout.CacheLayout) -> Terms:
        shape, sequences = self._shape, cache.sequences
        attention_bytes = self._decode_attention(cache)
        samples = self._settings.temperature > 0 or bool(self._settings.repetition_penalty)
        sorted_elements = samples * min(self._chunks.sort_elements, sequences * shape.vocab_size)
        sampling_bytes = self._logits(sequences) + sorted_elements * _SORT_BYTES
        sampling_bytes += self._sampling_extras(sequences)
        # Attention's tensors are freed before the output head runs.
        name = "attention" if attention_bytes > sampling_bytes else "logits"
        larger_bytes = max(attention_bytes, sampling_bytes)
        return {"activations": self._activations(sequences), name: larger_bytes}

    def _sampling_extras(self, sequences: int) -> float:
        """The log-probs; the tokens that have occurred, and a step's copy; a cut's mask."""
        settings = self._settings
        for_each_logit = FP32 * bool(settings.logprobs) + 2 * bool(settings.repetition_penalty)
        for_each_logit += bool(settings.top_k or settings.min_p)
        return sequences * self._shape.vocab_size * for_each_logit

    def _decode_attention(self, cache: layout.CacheLayout) -> float:
        """Partial results of all pools, and the queries, scores and weights of the largest.

        A CPU copies its results, and takes the shared pool one kv head at a time.
        A GPU is planned for torch's path, since Triton's may fail its check there.
        """
        readers = min(self._settings.rollout_n, cache.sequences)
        is_in_parts = self._is_cpu and not self._shape.attention_softcap
        page_bytes = PAGE_TOKENS * (3 if self._is_cpu else 2) * FP32
        shared_bytes = cache.shared_tokens * 2 * FP32 / (self._shape.kv_heads if is_in_parts else 1)
        pools = (
            (cache.sequences, shared_bytes),
            (cache.prompt_pages * readers, page_bytes),
            (cache.completion_pages, page_bytes),
        )
        head_bytes = self._shape.head_dim * self._element_bytes
        results = sum(visits * head_bytes for visits, _ in pools)
        row_bytes = head_bytes * (2 if is_in_parts else 1)
        largest = max(visits * (row_bytes + score_bytes) for visits, score_bytes in pools)
        return self._shape.attention_heads * (results + largest)

    def _logits(self, rows: int) -> float:
        """Logits in the model's precision and, where that is another, in fp32."""
        upcast_bytes = FP32 if self._element_bytes != FP32 else 0
        return logits_bytes(self._shape, rows, self._element_bytes, upcast_bytes)

    def _plain_forward(self, rows: int, length: int) -> Terms:
        """A pass with eager attention's scores and weights, as an unknown model may hold them."""
        square = length * length * self._shape.attention_heads * (self._element_bytes + FP32)
        return {"activations": self._activations(rows * length), "attention": rows * square}
