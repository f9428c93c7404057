"""The Megatron back end: megatron-core's ranks, under NeMo RL's own log-probs."""

import math

from vramplan.core import Terms
from vramplan.frameworks.nemo_rl.worker import ModelRole
from vramplan.memory.megatron import MegatronRank, megatron_ranks
from vramplan.memory.parallel import SplitHead
from vramplan.memory.passes import highest
from vramplan.memory.weights import BF16, FP32

_INT64 = 8
_FUSED_CHUNK_TOKENS = 256  # `fused_linear_logprobs_chunk_size` of the examples
# The fp32 logits, those less their maximum, and the exponential of that.
_LOG_SOFTMAX_BYTES = 3 * FP32
# A chunk's logits and softmax, and the targets as one-hot integers before and after their mask.
_CHUNK_GRADIENT_BYTES = 2 * FP32 + 2 * _INT64


class MegatronWorker:
    def __init__(self, role: ModelRole) -> None:
        self.role = role
        self.ranks = megatron_ranks(
            role.shape,
            role.settings,
            role.pool.gpu_count,
            role.micro_batches,
            has_vocabulary_head=role.has_vocabulary_head,
        )
        self.head, self.scoring_head = self._head(trains=True), self._head(trains=False)

    @property
    def held(self) -> Terms:
        return highest(*map(self._resident, self.ranks))

    @property
    def host_bytes(self) -> float:
        return max(rank.host for rank in self.ranks)

    def inference(self, tokens: int, *, with_state: bool) -> Terms:
        moved = {} if with_state else {"gradients": 0, "optimizer_state": 0}
        return highest(
            *(
                self._resident(rank) | moved | rank.inference(tokens, self.scoring_head)
                for rank in self.ranks
            )
        )

    def training(self, tokens: int) -> Terms:
        return highest(
            *(self._resident(rank) | rank.training(tokens, self.head) for rank in self.ranks)
        )

    def optimizer_step(self) -> Terms:
        return highest(
            *(
                self._resident(rank) | {"optimizer_scratch": rank.optimizer_scratch}
                for rank in self.ranks
            )
        )

    def largest_block(self, tokens: int) -> float:
        return max(rank.largest_block(tokens, self.head) for rank in self.ranks)

    def _resident(self, rank: MegatronRank) -> Terms:
        """In fp8, each matrix has a copy by rows and one by columns: at most its own size again."""
        return rank.resident() | {"cast_weights": rank.weights * self.role.settings.fp8_training}

    def _head(self, *, trains: bool) -> SplitHead:
        role, settings = self.role, self.role.settings
        columns = math.ceil(role.shape.vocab_size / settings.train_tp_size)
        columns = columns if role.has_vocabulary_head else 1
        chunk_bytes = _CHUNK_GRADIENT_BYTES if trains else _LOG_SOFTMAX_BYTES
        if settings.loss_head == "fused_linear":
            return SplitHead(columns, 0, 0, 0, _FUSED_CHUNK_TOKENS, chunk_bytes)
        if rows := settings.logprob_chunk_size:
            # The 16-bit logits, and their gradient: of one packed sequence, then of the whole row.
            return SplitHead(columns, BF16, 3 * BF16, BF16, rows, chunk_bytes)
        forward_bytes = _LOG_SOFTMAX_BYTES + BF16 * settings.defer_fp32_logits
        return SplitHead(columns, forward_bytes, _LOG_SOFTMAX_BYTES, FP32)
