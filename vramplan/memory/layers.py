"""What a decoder layer holds for each token, in training and without gradients, and the logits.

Checked against transformers 5.27 and peft 0.22 by benchmarks/trl_memory.py.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache

from vramplan.core.shape import Linear, ModelShape
from vramplan.memory.weights import FP32

_ATTENTION_OUTPUTS = {"o_proj", "out_proj", "dense", "c_proj"}
_MLP_INPUTS = {"gate_proj", "up_proj", "gate_up_proj", "c_fc", "fc1", "dense_h_to_4h"}
_MLP_OUTPUTS = {"down_proj", "c_proj", "fc2", "dense_4h_to_h"}
_QUERY_KEY_NORMS = {"qwen3", "qwen3_moe", "gemma3", "gemma3_text", "olmo2", "olmo3"}
_FOUR_FP32_NORMS = {"gemma2", "gemma3", "gemma3_text"}


@dataclass(frozen=True)
class Adapter:
    """LoRA as peft applies it."""

    rank: int
    targets: tuple[Linear, ...]
    element_bytes: int
    dropout: bool = False
    expert_widths: int = 0
    """Inputs plus outputs of every adapted expert's projections."""

    @property
    def parameters(self) -> int:
        widths = sum(each.count * (each.in_features + each.out_features) for each in self.targets)
        return self.rank * (widths + self.expert_widths)


def _role(linear: Linear, shape: ModelShape) -> str:
    """Which tensor a projection reads. GPT-2 gives two of them one name, so widths decide too."""
    if linear.name in _MLP_INPUTS:
        return "up"
    if linear.name in _ATTENTION_OUTPUTS and linear.in_features != shape.intermediate_size:
        return "output"
    if linear.name in _MLP_OUTPUTS:
        return "down"
    return "output" if linear.name in _ATTENTION_OUTPUTS else "heads"


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A decoder layer as it is run. Sizes are bytes for each token unless named otherwise."""

    shape: ModelShape
    stream_bytes: int
    """An element of the residual stream, which has the weights' type."""
    compute_bytes: int
    """An element of a projection's output: smaller than the stream's under autocast."""
    attention: str = "flash"
    """`flash` for any kernel that builds neither scores nor a mask; else `sdpa` or `eager`."""
    length: int = 0
    """Of the padded rows, which only those two depend on."""
    adapter: Adapter | None = None
    on_cpu: bool = False
    tensor_parallel: int = 1
    """GPUs that split the heads and the MLP in a pass without gradients."""
    fused_experts: bool = False
    """Whether a kernel routes tokens inside a workspace of its own, as vLLM's does."""
    fused_kernels: bool = False
    """Liger's: a norm keeps only its input, and the gated MLP only its gate and up."""

    @property
    def query_width(self) -> int:
        return self.shape.attention_heads * self.shape.head_dim

    @property
    def key_width(self) -> int:
        return self.shape.kv_heads * self.shape.head_dim

    @property
    def eager(self) -> bool:
        """Whether attention is eager, as it also is for capped scores, which SDPA cannot make."""
        capped_sdpa = self.attention == "sdpa" and self.shape.attention_softcap
        return self.attention == "eager" or capped_sdpa

    @property
    def autocast(self) -> bool:
        return self.compute_bytes < self.stream_bytes

    @cached_property
    def _trained(self) -> Counter[str]:
        """How many projections with a gradient read each tensor."""
        linears = self.adapter.targets if self.adapter else self.shape.linears
        return Counter(_role(linear, self.shape) for linear in linears)

    @property
    def saved(self) -> int:
        """Kept from the forward pass for the backward pass."""
        return self._attention_saved + self._mlp_saved

    @property
    def norm_saved(self) -> int:
        return self._norm_saved(self.shape.hidden_size, self.stream_bytes)

    @property
    def shared_mask(self) -> int:
        """The model's own attention mask, which all layers read: boolean, or additive if eager."""
        return self.length * (self.stream_bytes if self.eager else self.attention == "sdpa")

    @cached_property
    def backward_peak(self) -> int:
        """What is saved, plus the gradients in flight at the MLP or at the attention scores."""
        stream = 2 * self.shape.hidden_size * self.stream_bytes
        inner = self.shape.intermediate_size * self._mlp_bytes
        # The product's backward makes two gradients from one, once down_proj's input is freed.
        # A fused kernel writes them over the gate and the up.
        gradients = (1 if self.fused_kernels else 3 if self.shape.gated_mlp else 2) * inner
        mlp = self.saved + max(gradients - self._product_saved, self._down_adapter_scratch)
        # CUDA's softmax multiplies its output and that one's gradient into a third tensor.
        score_gradients = (2 if self.on_cpu else 3) * self._scores * FP32
        scores = self._attention_saved + score_gradients - self._cast_scores
        return stream + self.shared_mask + max(mlp, scores)

    @property
    def largest_block(self) -> int:
        """The largest single tensor of a pass."""
        return max(self._scores * FP32, self.shape.intermediate_size * self._mlp_bytes)

    @cached_property
    def inference_peak(self) -> int:
        """Without gradients: the embeddings, the stream, its norm and the widest operation."""
        shape = self.shape
        stream = 4 * shape.hidden_size * self.stream_bytes
        gate_up_product = 3 * shape.intermediate_size * self._mlp_bytes
        # A token's copy for each of its experts, their outputs, and those weighted.
        routed = 0 if self.fused_experts else 3 * shape.experts_per_token * shape.hidden_size
        mlp = gate_up_product // self.tensor_parallel + routed * self.stream_bytes
        # Queries and keys, each before and after the rotation, and its two halves.
        heads = 4 * (self.query_width + self.key_width) * self.stream_bytes // self.tensor_parallel
        scores = 2 * self._scores * FP32 + self._cast_scores
        return stream + self.shared_mask + max(mlp, heads + scores + self._mask)

    @cached_property
    def _attention_saved(self) -> int:
        query, key = self.query_width, self.key_width
        # Given a padding mask, SDPA and eager attention repeat keys and values for every head.
        repeated = key if self.attention == "flash" else query
        heads = (query + 2 * repeated) * self.compute_bytes
        inputs = self._inputs_saved("heads", self.shape.hidden_size, self.stream_bytes)
        output = self._inputs_saved("output", query, self.compute_bytes, held=not self.eager)
        if self.eager:
            capped = self._scores * self.compute_bytes if self.shape.attention_softcap else 0
            kernel = self._scores * FP32 + self._cast_scores + capped
        else:
            kernel = query * self.compute_bytes + self._mask
        head_norms = 0
        if self.shape.model_type in _QUERY_KEY_NORMS:
            head_norms = self._norm_saved(query + key, self.compute_bytes)
        return self._half_layer_norms + inputs + head_norms + heads + kernel + output

    @cached_property
    def _mlp_saved(self) -> int:
        tensors = (2 if self.fused_kernels else 3) if self.shape.gated_mlp else 1
        gate_activation_up = tensors * self.shape.intermediate_size * self._mlp_bytes
        inputs = self._inputs_saved("up", self.shape.hidden_size, self.stream_bytes)
        mlp = inputs + self._routed_saved + gate_activation_up + self._product_saved
        return self._half_layer_norms + mlp

    @property
    def _product_saved(self) -> int:
        if self.shape.experts:
            return self._trains_experts * self.shape.intermediate_size * self._mlp_bytes
        return self._inputs_saved("down", self.shape.intermediate_size, self.compute_bytes)

    @property
    def _half_layer_norms(self) -> int:
        return self.norm_saved * (2 if self.shape.model_type in _FOUR_FP32_NORMS else 1)

    def _norm_saved(self, width: int, element_bytes: int) -> int:
        """RMSNorm keeps its input in fp32, and its normalised output if the weight is trained."""
        if self.fused_kernels:
            return width * element_bytes
        if self.adapter:
            return width * FP32
        output_bytes = FP32 if self.shape.model_type in _FOUR_FP32_NORMS else element_bytes
        return width * (FP32 + output_bytes)

    def _inputs_saved(self, role: str, width: int, element_bytes: int, held: bool = False) -> int:
        """A trained projection keeps its input: the shared tensor, or a cast copy of its own.

        `held` says that an earlier operation keeps the shared tensor anyway.
        """
        readers = self._trained[role]
        shared = width * element_bytes if readers and not held else 0
        if self.adapter is None:
            own = readers * width * self.compute_bytes
            return shared if element_bytes == self.compute_bytes else own
        noise_bytes = (self.adapter.element_bytes if self.on_cpu else 1) * self.adapter.dropout
        low_rank = readers * self.adapter.rank * self.compute_bytes
        uncast = element_bytes == self.adapter.element_bytes == self.compute_bytes
        if uncast and not noise_bytes:
            return low_rank + shared
        return low_rank + readers * width * (self.compute_bytes + noise_bytes)

    @property
    def _down_adapter_scratch(self) -> int:
        """While down_proj is recomputed: the product, and the copies that its adapter drops."""
        if self.adapter is None or not self._trained["down"]:
            return 0
        cast = self.adapter.element_bytes != self.compute_bytes
        copies = cast * (1 + self.adapter.dropout) * self.adapter.element_bytes
        residual_normed_output = 3 * self.shape.hidden_size * self.stream_bytes
        return self.shape.intermediate_size * (self.compute_bytes + copies) + residual_normed_output

    @property
    def _mlp_bytes(self) -> int:
        """An element of the MLP. Autocast leaves experts' grouped products in the weights' type."""
        return self.stream_bytes if self.shape.experts else self.compute_bytes

    @property
    def _routed_saved(self) -> int:
        """A token's copy for each of its experts (if they are trained), and their outputs."""
        if not self.shape.experts:
            return 0
        copies = (1 + self._trains_experts) * self.shape.experts_per_token + self._trains_experts
        return copies * self.shape.hidden_size * self.stream_bytes

    @property
    def _trains_experts(self) -> bool:
        return self.adapter is None or self.adapter.expert_widths > 0 or self._trained["down"] > 0

    @property
    def _scores(self) -> int:
        """Elements of the attention matrix, which only eager attention builds."""
        return self.shape.attention_heads * self.length if self.eager else 0

    @property
    def _cast_scores(self) -> int:
        return self._scores * self.compute_bytes if self.compute_bytes < FP32 else 0

    @property
    def _mask(self) -> int:
        """The additive mask that SDPA makes of the boolean one in every layer."""
        return self.length * self.compute_bytes if self.attention == "sdpa" else 0


@lru_cache(maxsize=1024)
def plain_layer(
    shape: ModelShape, element_bytes: int, tensor_parallel: int = 1, fused_experts: bool = False
) -> Layer:
    """One that computes in the type of its weights, on rows without padding."""
    return Layer(
        shape=shape,
        stream_bytes=element_bytes,
        compute_bytes=element_bytes,
        tensor_parallel=tensor_parallel,
        fused_experts=fused_experts,
    )


def logits_bytes(shape: ModelShape, rows: float, *copies: float) -> float:
    """Tensors of one value for each row and each entry of the vocabulary.

    `copies` has the element size of each such tensor that is alive at once.
    """
    return rows * shape.vocab_size * sum(copies)
