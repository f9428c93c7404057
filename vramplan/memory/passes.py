"""The moments of a training step at which memory can peak, each a sum of named terms.

A step's peak is not its terms added up: activations shrink as gradients grow, and the output
head's buffers are gone before the first layer is recomputed.
"""

from dataclasses import dataclass, replace
from typing import Protocol

from vramplan.core import ModelShape, Terms
from vramplan.memory.layers import Layer, logits_bytes
from vramplan.memory.state import TrainingState, Weights
from vramplan.memory.weights import in_layers, in_projections


class Head(Protocol):
    """An output head and its loss: bytes in flight for a batch of that many tokens."""

    def forward(self, tokens: int) -> float: ...

    def backward(self, tokens: int) -> float: ...

    def largest_block(self, tokens: int) -> float: ...


def highest(*moments: Terms) -> Terms:
    """The moment whose terms add up to the most."""
    return max(moments, key=lambda terms: sum(terms.values()))


def in_experts(shape: ModelShape) -> int:
    return in_layers(shape) - in_projections(shape) - shape.tower_parameters


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """A model as a trainer holds it on one device."""

    layer: Layer
    weights: Weights
    state: TrainingState
    checkpointing: bool
    accumulates: bool
    offloads_activations: bool
    head_parameters: int
    """Of the output head, if it is trained."""
    dequantised_bytes: int
    keeps_layer_inputs: bool = False
    """Whether each layer's input and its gradient outlive that layer's backward pass."""
    keeps_logits: bool = False
    """Whether the loop holds the model's output through the backward pass."""

    @property
    def shape(self) -> ModelShape:
        return self.layer.shape

    @property
    def cached_casts(self) -> float:
        """Autocast keeps its copy of every weight that is not frozen until the pass returns."""
        return self._layer_casts * (1 if self.layer.adapter else self.shape.layers)

    def held(self) -> Terms:
        """What is there before a micro-batch starts, and through it."""
        return self.state.resident | {
            "gradients": self.state.gradients if self.accumulates else 0,
            "gathered_weights": self.state.gathered,
        }

    def idle(self) -> Terms:
        """Between optimizer steps, when the gradients have been dropped."""
        return self.held() | {"gradients": 0}

    def saved(self, tokens: int) -> Terms:
        """What a forward pass leaves behind for the backward pass."""
        kept_casts = 0 if self.checkpointing else self._layer_casts * self.shape.layers
        return {"activations": self._activations(tokens), "cast_weights": kept_casts}

    def inference(self, tokens: int, head: Head) -> Terms:
        """A pass without gradients, beyond the weights."""
        stream = tokens * self.shape.hidden_size * self.layer.stream_bytes
        in_layer = tokens * self.layer.inference_peak + self.dequantised_bytes
        # A separate reference model is gathered in its own way.
        freed = self._freed_at_head if self.layer.adapter else 0
        working = max(in_layer, stream + head.forward(tokens) - freed)
        return {"inference_pass": working + self.cached_casts}

    def forward(self, tokens: int, head: Head) -> Terms:
        in_layer = tokens * self.layer.inference_peak if self.checkpointing else 0
        terms = self.held() | self.saved(tokens)
        terms["cast_weights"] = max(terms["cast_weights"], self.cached_casts)
        gathered = self.state.gathered - self._freed_at_head
        at_head = {"output_head": head.forward(tokens), "gathered_weights": gathered}
        return highest(terms | at_head, terms | {"layer_in_use": in_layer})

    @property
    def _freed_at_head(self) -> float:
        """The gathered weights and buffers of the layers that are gone when the head runs."""
        at_head = self.state.backward[0].terms.get("gathered_weights", self.state.gathered)
        return max(0, self.state.gathered - at_head)

    def backward(self, tokens: int, head: Head) -> Terms:
        held = self.held() | {"gradients_in_transit": self.state.reducing}
        if self.keeps_logits:
            held["kept_logits"] = logits_bytes(self.shape, tokens, self.layer.compute_bytes)
        places = {
            "head": held | self.saved(tokens) | {"output_head": head.backward(tokens)},
            "top_layer": self._in_layer(held, tokens, self.shape.layers - 1),
            "bottom_layer": self._in_layer(held, tokens, 0),
            "embedding": self._in_embedding(held, tokens),
        }
        return highest(*(places[place] | terms for place, terms in self.state.backward))

    def optimizer_step(self) -> Terms:
        scratch = {"gradients": self.state.gradients, "optimizer_scratch": self.state.step_scratch}
        return self.state.resident | scratch | self.state.step

    def _activations(self, tokens: int, layers: int | None = None) -> int:
        """Of the lowest `layers` layers; by default of all, and of the final norm."""
        stream = self.shape.hidden_size * self.layer.stream_bytes
        each = stream if self.checkpointing else self.layer.saved
        count = self.shape.layers if layers is None else layers
        top = self.layer.norm_saved + stream if layers is None else 0
        # TRL's offloading keeps about one layer's tensors on their way to and from the host.
        return tokens * (each * (min(count, 1) if self.offloads_activations else count) + top)

    def offloaded_activation_bytes(self, tokens: int) -> int:
        kept_here = replace(self, offloads_activations=False)
        return kept_here._activations(tokens) - self._activations(tokens)

    def _in_layer(self, held: Terms, tokens: int, below: int) -> Terms:
        """Midway through the layer that has `below` layers under it."""
        layers = self.shape.layers
        embedding_share = self._embedding_parameters / self.weights.trained
        made_share = 1 - embedding_share - self._layer_share * (below + 2 / 3)
        if self.shape.tied_embeddings:
            made_share += self.head_parameters / self.weights.trained
        # A tied head's gradient waits for the embedding's before it joins the accumulated one.
        waiting = self._waiting_head_bytes if self.accumulates else 0
        casts = self._layer_casts * (1 if self.checkpointing else min(layers, below + 1))
        done = 2 * (layers - 1 - below) if self.keeps_layer_inputs else 0
        kept = done * tokens * self.shape.hidden_size * self.layer.stream_bytes
        return held | {
            "gradients": max(held["gradients"], made_share * self.state.gradients) + waiting,
            "activations": self._activations(tokens, below) + kept,
            "cast_weights": casts,
            "layer_in_use": tokens * self.layer.backward_peak
            + self._merged_experts
            + self.dequantised_bytes,
        }

    def _in_embedding(self, held: Terms, tokens: int) -> Terms:
        """The embedding's gradient is dense, and is added to others out of place."""
        dense = self._embedding_parameters * self.layer.stream_bytes
        extra_copies = (2 if self._waiting_head_bytes else 0) + self.accumulates
        stream = tokens * self.shape.hidden_size * self.layer.stream_bytes
        gradient = extra_copies * dense + stream
        return held | {"gradients": self.state.gradients, "embedding_gradient": gradient}

    @property
    def _embedding_parameters(self) -> int:
        return 0 if self.layer.adapter else self.shape.vocab_size * self.shape.hidden_size

    @property
    def _waiting_head_bytes(self) -> int:
        return self.head_parameters * self.layer.stream_bytes if self.shape.tied_embeddings else 0

    @property
    def _layer_share(self) -> float:
        """One layer's share of the trained parameters."""
        if self.layer.adapter:
            return 1 / self.shape.layers
        return in_layers(self.shape) / self.shape.layers / self.weights.trained

    @property
    def _layer_casts(self) -> float:
        """Copies of one layer's weights that its backward pass needs."""
        casts = self.layer.autocast and not self.dequantised_bytes
        projections = in_projections(self.shape) / self.shape.layers
        return casts * projections * self.layer.compute_bytes + self._merged_experts

    @property
    def _merged_experts(self) -> float:
        """PEFT adds its adapters into a copy of all of a layer's experts, in every pass."""
        adapter, shape = self.layer.adapter, self.shape
        if adapter is None or not adapter.expert_widths:
            return 0
        return in_experts(shape) / shape.layers * self.layer.stream_bytes
