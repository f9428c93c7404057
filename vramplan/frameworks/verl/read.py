"""A verl command line as a job. What it leaves out takes verl's default, not ours."""

from typing import Any

from vramplan.core import dialects
from vramplan.core.errors import CannotJudgeError, InputError
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.settings import DECLARATIONS
from vramplan.frameworks.base import Reading
from vramplan.frameworks.launches import Launch
from vramplan.frameworks.verl import keys
from vramplan.frameworks.verl.compose import Composed, compose
from vramplan.launch.hydra import override


def read_launch(launch: Launch) -> Reading:
    composed = compose(launch)
    has_critic = composed.get("critic.enable")
    if has_critic is None:
        has_critic = composed.get("algorithm.adv_estimator") == "gae"
    kind = "ppo" if has_critic else "grpo"
    settings, unresolved = _settings(composed, kind)
    gpu_count, nodes = _gpus(composed, unresolved)
    micro_batches = _needed_micro_batches(settings, kind)
    problems, repairs = _broken_rules(composed, settings, micro_batches)
    model, data = composed.get(keys.MODEL_PATH), composed.get("data.train_files")
    return Reading(
        framework="verl",
        kind=kind,
        model=None if model is None else str(model),
        settings=settings,
        data=None if data is None else str(data),
        gpu_count=gpu_count,
        nodes=nodes,
        unresolved=unresolved | _other_doubts(composed),
        missing={
            name: f"verl refuses to start without {key}, unless use_dynamic_bsz is on."
            for name, key in micro_batches.items()
            if name not in settings
        },
        late_defaults=_full_context,
        problems=composed.problems + problems,
        repairs=repairs,
        unmodelled=_unmodelled(composed, kind),
        notes=composed.notes + _surprises(composed, settings, kind),
    )


def _full_context(job: Job, hardware: Hardware) -> dict[str, Any]:
    return {"max_model_len": job.shape.max_positions}


def _settings(composed: Composed, kind: str) -> tuple[dict[str, Any], dict[str, str]]:
    settings: dict[str, Any] = {}
    unresolved = {}
    for name, own_keys in dialects.keys(kind, "verl").items():
        changed = (
            k for k in own_keys if composed.get(k) != keys.DEFAULTS.get(k) or k in composed.doubts
        )
        key = next(changed, own_keys[0])
        if key in composed.doubts:
            unresolved[name] = f"{key}: {composed.doubts[key]}"
        elif (value := composed.get(key)) is not None:
            try:
                settings[name] = DECLARATIONS[name].read(value, key)
            except InputError as error:
                unresolved[name] = str(error)
    if settings.get("use_kl_in_reward"):
        settings["use_kl_reference"] = True
    if settings.get("lora_target_modules") == ("all-linear",):
        del settings["lora_target_modules"]
    if settings.get("critic_model") == composed.get(keys.MODEL_PATH):
        settings.pop("critic_model", None)
    if composed.doubts.get("critic.model.path", "") == composed.doubts.get(keys.MODEL_PATH):
        # The same unknown in both places: --model then stands for both.
        unresolved.pop("critic_model", None)
    # Neither changes a peak by enough to hold up a verdict.
    for name in ("total_training_steps", "dataloader_num_workers"):
        unresolved.pop(name, None)
    return settings, unresolved


def _gpus(composed: Composed, unresolved: dict[str, str]) -> tuple[int | None, int | None]:
    for key in (keys.GPUS_PER_NODE, keys.NODES):
        value = composed.get(key)
        if type(value) is not int or value < 1:
            why = composed.doubts.get(key, f"{value!r} is not a count")
            unresolved["gpu_count"] = f"{key}: {why}"
            return None, None
    return composed.get(keys.GPUS_PER_NODE) * composed.get(keys.NODES), composed.get(keys.NODES)


def _other_doubts(composed: Composed) -> dict[str, str]:
    """Of the keys that are not settings, those that decide what kind of job this is."""
    names = {key: key for key in (*keys.REQUIRED_VALUES, "critic.enable")}
    names |= {keys.MODEL_PATH: "model", f"{keys.ACTOR}.strategy": "strategy", "": "arguments"}
    return {
        names[key]: f"{key or 'a whole argument'}: {why}"
        for key, why in composed.doubts.items()
        if key in names
    }


def _needed_micro_batches(settings: dict[str, Any], kind: str) -> dict[str, str]:
    """verl asks for the reference's even with LoRA, where it goes unused."""
    if settings.get("use_dynamic_bsz", True):
        return {}
    names = ["actor_micro_batch", "rollout_logprob_micro_batch"]
    names += ["ref_logprob_micro_batch"] * settings.get("use_kl_reference", False)
    names += ["critic_micro_batch"] * (kind == "ppo")
    return {name: dialects.keys(kind, "verl")[name][0] for name in names}


def _broken_rules(
    composed: Composed, settings: dict[str, Any], micro_batches: dict[str, str]
) -> tuple[list[str], dict[str, Any]]:
    """Rules on keys that are not settings; `planner.problems` has those on settings."""
    broken: list[tuple[str, str, Any]] = []
    for key in micro_batches.values():
        old_key = key.removesuffix("_per_gpu")
        if composed.get(old_key) is None:
            continue
        if composed.get(key) is None and key not in composed.doubts:
            raise CannotJudgeError(
                f"{old_key} counts over all GPUs, as in older versions of verl; {keys.VERSION} "
                f"needs {key}. Divide it by the GPU count and rename it."
            )
        broken.append((f"verl refuses {old_key} beside {key}.", old_key, None))
    if composed.get(keys.ENGINE) is None:
        broken.append(
            (f"verl {keys.VERSION} has no default for {keys.ENGINE}.", keys.ENGINE, "vllm")
        )
    if composed.get(mode := f"{keys.ROLLOUT}.mode") == "sync":
        broken.append((f"verl {keys.VERSION} has removed {mode}=sync.", mode, "async"))
    if composed.get(stages := f"{keys.ROLLOUT}.pipeline_model_parallel_size") not in (None, 1):
        broken.append((f"verl has no {stages} above 1 for vLLM.", stages, 1))
    is_dynamic = settings.get("use_dynamic_bsz")
    follower = f"{keys.ROLLOUT}.log_prob_use_dynamic_bsz"
    if is_dynamic is not None and composed.get(follower) not in (None, is_dynamic):
        broken.append(
            (f"{follower} must equal {keys.ACTOR}.use_dynamic_bsz.", follower, is_dynamic)
        )
    summons_layers = settings.get("lora_rank") and settings.get("layered_summon")
    if summons_layers and str(composed.get(keys.LOAD_FORMAT)).startswith("dummy"):
        why = "With LoRA, layered_summon needs vLLM to load real weights, or the first sync fails."
        broken.append((why, keys.LOAD_FORMAT, "safetensors"))
    problems = [f"{why} Set {override(key, value)}." for why, key, value in broken]
    return problems, {key: value for _, key, value in broken}


def _unmodelled(composed: Composed, kind: str) -> list[str]:
    assumed = keys.UNMODELLED | (keys.UNMODELLED_CRITIC if kind == "ppo" else {})
    for own, leader in (
        (
            f"{keys.REF}.log_prob_max_token_len_per_gpu",
            f"{keys.ROLLOUT}.log_prob_max_token_len_per_gpu",
        ),
        ("critic.ppo_mini_batch_size", f"{keys.ACTOR}.ppo_mini_batch_size"),
    ):
        assumed[own] = composed.get(leader) or composed.get(
            f"{keys.ACTOR}.ppo_max_token_len_per_gpu"
        )
    found = []
    if kind == "ppo" and keys.CRITIC_TOKENS not in composed.values:
        found.append(
            f"{keys.CRITIC_TOKENS}=32768 (it sizes the critic's passes, not the micro-batch)"
        )
    for key, value in composed.values.items():
        if key in assumed or key.startswith(keys.UNMODELLED_GROUPS):
            if key in composed.doubts:
                found.append(f"{key}=?")
            elif value != assumed.get(key):
                found.append(f"{key}={value}")
    return found


def _surprises(composed: Composed, settings: dict[str, Any], kind: str) -> list[str]:
    """Defaults that cost memory and that people seldom mean."""
    notes = []
    if kind == "ppo" and "algorithm.adv_estimator" not in composed.values:
        notes.append("algorithm.adv_estimator defaults to gae, so verl also trains a critic.")
    if kind == "ppo" and "critic.model.path" not in composed.values:
        notes.append(
            "critic.model.path is not set. It was judged as the actor's model, but verl does not "
            "follow the actor: it looks for ~/models/deepseek-llm-7b-chat."
        )
    batch, mini_batch = (
        settings.get(name, 1) for name in ("train_batch_size", "ppo_mini_batch_size")
    )
    if batch > mini_batch and batch % mini_batch:
        notes.append(
            f"The train batch ({batch}) is not a multiple of the mini-batch ({mini_batch}), so "
            "verl pads every step with filler samples."
        )
    if composed.get(f"{keys.ROLLOUT}.max_model_len") is None:
        notes.append(
            f"{keys.ROLLOUT}.max_model_len is not set, so vLLM must hold one request of the "
            "model's whole context. Prompt cap plus response cap is enough."
        )
    return notes
