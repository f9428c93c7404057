"""How many real tokens the fullest micro-batch of a verl run holds."""

import math
from typing import NamedTuple

from vramplan.core import Job, Settings
from vramplan.frameworks.verl.behaviour import Order, behaviour
from vramplan.frameworks.verl.placement import trainer_gpus
from vramplan.frameworks.verl.settings import is_megatron
from vramplan.memory.lengths import cap_tokens

# The means over the RLVRAMBench configurations, 226 and 318, rounded up.
TYPICAL_PROMPT_TOKENS = 300
TYPICAL_RESPONSE_TOKENS = 325

# Lengths have a roughly exponential tail: the longest of N exceeds the mean by this share of it
# for each factor e in N. The shares are neither published nor fitted: the coefficients on the
# logits and the activations absorb their error.
_PROMPT_TAIL = 0.15
_RESPONSE_TAIL = 0.35
_TAIL_FOR_STEPS = 0.3
_GROWTH_ENDS_AT_STEP = 1000
CRITIC_BUDGET_TOKENS = 32768  # see `keys.CRITIC_TOKENS`


class StepLengths(NamedTuple):
    """One step's sequences, as one GPU sees them."""

    prompt_tokens: float
    response_tokens: float
    longest_prompt_tokens: float
    longest_response_tokens: float
    sequences: float
    mini_batch_sequences: float
    log_steps: float
    settings: Settings
    ranks: float
    order: Order
    padded_tokens: int
    """What every sequence takes in a pass, where all are padded to the caps. Else 0."""

    @property
    def update_tokens(self) -> float:
        budget = self.settings.ppo_max_token_len_per_gpu
        return self._tokens(self.settings.actor_micro_batch, budget, self.mini_batch_sequences)

    @property
    def later_update_tokens(self) -> float:
        """A pass that follows another of its mini-batch, and so has at most half of that."""
        budget, half = self.settings.ppo_max_token_len_per_gpu, self.mini_batch_sequences / 2
        tokens = self._tokens(self.settings.actor_micro_batch, budget, math.ceil(half))
        return min(tokens, self.update_tokens)

    @property
    def micro_batches(self) -> int:
        """Of one optimizer step."""
        settings, sequences = self.settings, self.mini_batch_sequences
        if not settings.use_dynamic_bsz:
            return math.ceil(sequences / settings.actor_micro_batch)
        tokens = sequences * (self.prompt_tokens + self.response_tokens) / sequence_split(settings)
        return math.ceil(min(sequences, tokens / settings.ppo_max_token_len_per_gpu))

    @property
    def critic_tokens(self) -> float:
        """The critic's pass. verl ignores its micro-batch and fills a budget that a plan lowers."""
        settings, available = self.settings, self.mini_batch_sequences
        size = settings.critic_micro_batch or available
        tokens = self._tokens(size, settings.ppo_max_token_len_per_gpu, available)
        return min(tokens, max(CRITIC_BUDGET_TOKENS, self._tokens(1, math.inf, 1)))

    @property
    def log_prob_tokens(self) -> float:
        settings = self.settings
        return (
            0
            if settings.bypass_mode
            else self._scoring_tokens(settings.rollout_logprob_micro_batch)
        )

    @property
    def reference_tokens(self) -> float:
        settings = self.settings
        size = settings.ref_logprob_micro_batch or settings.rollout_logprob_micro_batch
        return self._scoring_tokens(size)

    def _scoring_tokens(self, size: int | None) -> float:
        settings = self.settings
        budget = settings.log_prob_max_token_len_per_gpu or settings.ppo_max_token_len_per_gpu
        return self._tokens(size or settings.actor_micro_batch, budget, self.sequences)

    def _tokens(self, size: float, budget_tokens: float, available: float) -> float:
        """The fullest micro-batch."""
        settings = self.settings
        size = available if settings.use_dynamic_bsz else min(size, available)
        padded_to = size if settings.use_remove_padding else 1
        length = self.padded_tokens or self._mean_in_fullest(padded_to)
        tokens = size * length / sequence_split(settings)
        return min(tokens, budget_tokens) if settings.use_dynamic_bsz else tokens

    def _mean_in_fullest(self, count: float) -> float:
        """The mean length in the run's fullest group of `count` neighbouring sequences."""
        over_steps = _TAIL_FOR_STEPS * self.log_steps / math.sqrt(count)

        def longest_of(sequences: float) -> float:
            return math.log(max(1, sequences / count)) + over_steps

        # In no order, it is the luckiest of all the run's groups.
        luck = (math.log(self.sequences / count * self.ranks) + self.log_steps) / count
        by_chance = min(luck + math.sqrt(luck), longest_of(self.sequences))
        prompt_rarity = response_rarity = by_chance
        if self.order == "length":
            prompt_rarity = response_rarity = longest_of(self.sequences)
        elif self.order == "finish":  # The last to finish are the longest of those running.
            running = min(self.sequences, self.settings.max_num_seqs)
            response_rarity = max(by_chance, longest_of(running))
        prompt = self.prompt_tokens * (1 + _PROMPT_TAIL * prompt_rarity)
        response = self.response_tokens * (1 + _RESPONSE_TAIL * response_rarity)
        return min(prompt, self.longest_prompt_tokens) + min(response, self.longest_response_tokens)


def sequence_split(settings: Settings) -> int:
    """The GPUs that each take a part of every sequence. Token budgets are of one part."""
    return settings.train_cp_size if is_megatron(settings) else settings.sequence_parallel_size


def group_gpus(settings: Settings) -> int:
    """The GPUs that work on one micro-batch together."""
    layers_split = settings.train_tp_size * settings.train_pp_size if is_megatron(settings) else 1
    return sequence_split(settings) * layers_split


def step_lengths(job: Job, gpu_count: int) -> StepLengths:
    """`gpu_count` is of all the job's GPUs."""
    settings = job.settings
    gpu_count = trainer_gpus(settings, gpu_count)
    prompt_cap = min(settings.max_prompt_length, settings.longest_prompt_length or math.inf)
    response_cap = settings.max_response_length
    prompt, response = prompt_cap, response_cap
    if settings.assume_lengths == "typical":
        prompt, response = TYPICAL_PROMPT_TOKENS, TYPICAL_RESPONSE_TOKENS
    per_prompt = settings.rollout_n * group_gpus(settings) / gpu_count
    mini_batch = min(settings.train_batch_size, settings.ppo_mini_batch_size or math.inf)
    does = behaviour(job)
    return StepLengths(
        prompt_tokens=min(settings.mean_prompt_length or prompt, prompt_cap),
        response_tokens=min(settings.mean_response_length or response, response_cap),
        longest_prompt_tokens=prompt_cap,
        longest_response_tokens=response_cap,
        sequences=max(1, settings.train_batch_size * per_prompt),
        mini_batch_sequences=max(1, mini_batch * per_prompt),
        log_steps=math.log(min(settings.total_training_steps, _GROWTH_ENDS_AT_STEP)),
        settings=settings,
        ranks=max(1, gpu_count / group_gpus(settings)),
        order=does.order,
        padded_tokens=cap_tokens(job) * (does.pads_to_caps and not settings.use_remove_padding),
    )


def assumptions(lengths: StepLengths) -> list[str]:
    """What stood in for the mean lengths that the job does not give."""
    settings = lengths.settings
    assumed = []
    if settings.mean_prompt_length is None:
        assumed.append(f"prompts of {lengths.prompt_tokens:,.0f}")
    if settings.mean_response_length is None:
        assumed.append(f"responses of {lengths.response_tokens:,.0f}")
    if not assumed:
        return []
    why = "typical of the measured runs" if settings.assume_lengths == "typical" else "the cap"
    return [
        f"Assumes {' and '.join(assumed)} tokens: {why}. "
        "Set mean_prompt_length and mean_response_length where you know them."
    ]


def sequences_per_step(job: Job) -> int:
    """verl's samples in one step, over all GPUs."""
    return job.settings.train_batch_size * job.settings.rollout_n


def sequences_per_update(job: Job) -> int:
    """The samples of one optimizer step: verl may take several for each batch of rollouts."""
    mini_batch = job.settings.ppo_mini_batch_size
    return mini_batch * job.settings.rollout_n if mini_batch else sequences_per_step(job)
