"""A verl command line as a job. What it leaves out takes verl's default, not ours."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from vramplan.core import CannotJudgeError, spelling
from vramplan.core.versions import release
from vramplan.frameworks.verl import keys
from vramplan.frameworks.verl.compose import Composed, compose
from vramplan.frameworks.verl.export import prefixed
from vramplan.frameworks.verl.settings import ACTOR, LOAD_FORMAT, REF, ROLLOUT, VERSION
from vramplan.launch.edits import hydra_edit
from vramplan.launch.hydra import override
from vramplan.launch.keys import Found, read
from vramplan.launch.launches import Entry, Launch
from vramplan.launch.reading import Reading, whole_context
from vramplan.launch.shell.syntax import Span

_ENTRY = re.compile(
    r"(?:^|[/.])(main_ppo(?:_\w+)?(?:\.py)?)$"
    r"|^(?:verl\.(?:trainer|experimental)|recipe)\.[\w.]*(?:main|trainer)\w*$"
)


def recognise(word: str, following: str) -> Entry | None:
    return Entry(None, word) if _ENTRY.search(word) else None


def edit(launch: Launch, key: str, value: Any) -> tuple[Span | None, str]:
    return hydra_edit(launch, prefixed(key), value)


def read_config(path: Path, raw: Mapping[Any, Any], env: Mapping[str, str]) -> Reading | None:
    if "actor_rollout_ref" in raw:
        raise CannotJudgeError(
            f"{path} is a Hydra config of verl, which is not read. Give the launch script, or "
            "describe the job to `vramplan suggest` with --set."
        )
    return None


def read_launch(launch: Launch, env: Mapping[str, str]) -> Reading:
    """The launch's job. Its own `kind`, if it has one, holds if it names no estimator or critic."""
    composed = compose(launch)
    kind = "ppo" if composed.get("algorithm.adv_estimator") == "gae" else "grpo"
    if (has_critic := composed.get("critic.enable")) is not None:
        kind = "ppo" if has_critic else "grpo"
    elif not any(key.startswith(("algorithm.adv_estimator", "critic.")) for key in composed.values):
        kind = launch.kind or kind
    found = _settings(composed, kind)
    settings, unresolved = found.settings, found.unresolved
    gpu_count, nodes = _gpus(composed, unresolved)
    micro_batches = _needed_micro_batches(settings, kind)
    problems, repairs = _broken_rules(composed, settings, micro_batches, launch.is_lenient)
    model, data = composed.get(keys.MODEL_PATH), composed.get("data.train_files")
    table = spelling.keys(kind, "verl")
    since = [version for name in found.stated if (version := table[name].since)]
    return Reading(
        framework="verl",
        kind=kind,
        model=None if model is None else str(model),
        settings=settings,
        stated=found.stated,
        least_versions={"verl_version": max(since, key=release)} if since else {},
        data=None if data is None else str(data),
        gpu_count=gpu_count,
        nodes=nodes,
        unresolved=unresolved | _other_doubts(composed),
        missing={
            name: f"verl refuses to start without {key}, unless use_dynamic_bsz is on."
            for name, key in micro_batches.items()
            if name not in settings
        },
        late_defaults=whole_context,
        problems=composed.problems + problems,
        repairs=repairs,
        unmodelled=_unmodelled(composed, kind, {table[name].names[0] for name in settings}),
        notes=composed.notes + _surprises(composed, settings, kind),
    )


def _settings(composed: Composed, kind: str) -> Found:
    found = read(kind, "verl", composed.values.get, composed.doubts)
    settings, unresolved = found.settings, found.unresolved
    if composed.get(f"{ROLLOUT}.quantization") not in (None, "fp8"):  # Listed as not modelled.
        unresolved.pop("quantization", None)
        settings.pop("quantization", None)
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
    return found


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
    names |= {keys.MODEL_PATH: "model", f"{ACTOR}.strategy": "strategy", "": "arguments"}
    return {
        names[key]: f"{key or 'a whole argument'}: {why}"
        for key, why in composed.doubts.items()
        if key in names
    }


def _needed_micro_batches(settings: dict[str, Any], kind: str) -> dict[str, str]:
    """The micro-batch keys that verl demands: the reference's even with LoRA, where it is idle."""
    if settings.get("use_dynamic_bsz", True):
        return {}
    names = ["actor_micro_batch", "rollout_logprob_micro_batch"]
    names += ["ref_logprob_micro_batch"] * settings.get("use_kl_reference", False)
    names += ["critic_micro_batch"] * (kind == "ppo")
    return {name: spelling.keys(kind, "verl")[name].names[0] for name in names}


def _broken_rules(
    composed: Composed, settings: dict[str, Any], micro_batches: dict[str, str], is_lenient: bool
) -> tuple[list[str], dict[str, Any]]:
    """Rules on keys that are not settings; `planner.problems` has those on settings."""
    broken: list[tuple[str, str, Any]] = []
    for key in micro_batches.values():
        old_key = key.removesuffix("_per_gpu")
        if composed.get(old_key) is None:
            continue
        if composed.get(key) is None and key not in composed.doubts and not is_lenient:
            raise CannotJudgeError(
                f"{old_key} counts over all GPUs, as in older versions of verl; {VERSION} "
                f"needs {key}. Divide it by the GPU count and rename it."
            )
        broken.append((f"verl refuses {old_key} beside {key}.", old_key, None))
    if composed.get(keys.ENGINE) is None:
        broken.append((f"verl {VERSION} has no default for {keys.ENGINE}.", keys.ENGINE, "vllm"))
    if composed.get(mode := f"{ROLLOUT}.mode") == "sync":
        broken.append((f"verl {VERSION} has removed {mode}=sync.", mode, "async"))
    if composed.get(stages := f"{ROLLOUT}.pipeline_model_parallel_size") not in (None, 1):
        broken.append((f"verl has no {stages} above 1 for vLLM.", stages, 1))
    is_dynamic = settings.get("use_dynamic_bsz")
    follower = f"{ROLLOUT}.log_prob_use_dynamic_bsz"
    if is_dynamic is not None and composed.get(follower) not in (None, is_dynamic):
        broken.append((f"{follower} must equal {ACTOR}.use_dynamic_bsz.", follower, is_dynamic))
    summons_layers = settings.get("lora_rank") and settings.get("layered_summon")
    if summons_layers and str(composed.get(LOAD_FORMAT)).startswith("dummy"):
        why = "With LoRA, layered_summon needs vLLM to load real weights, or the first sync fails."
        broken.append((why, LOAD_FORMAT, "safetensors"))
    problems = [f"{why} Set {override(key, value)}." for why, key, value in broken]
    return problems, {key: value for _, key, value in broken}


def _unmodelled(composed: Composed, kind: str, modelled: Collection[str]) -> list[str]:
    assumed = keys.UNMODELLED | (keys.UNMODELLED_CRITIC if kind == "ppo" else {})
    for own, leader in (
        (f"{REF}.log_prob_max_token_len_per_gpu", f"{ROLLOUT}.log_prob_max_token_len_per_gpu"),
        ("critic.ppo_mini_batch_size", f"{ACTOR}.ppo_mini_batch_size"),
    ):
        assumed[own] = composed.get(leader) or composed.get(f"{ACTOR}.ppo_max_token_len_per_gpu")
    found = []
    if kind == "ppo" and keys.CRITIC_TOKENS not in composed.values:
        why = "it sizes the critic's passes, not the micro-batch"
        found.append(f"{keys.CRITIC_TOKENS}=32768 ({why})")
    for key, value in composed.values.items():
        if key not in modelled and (key in assumed or key.startswith(keys.UNMODELLED_GROUPS)):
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
    batch, mini_batch = settings.get("train_batch_size", 1), settings.get("ppo_mini_batch_size", 1)
    if batch > mini_batch and batch % mini_batch:
        notes.append(
            f"The train batch ({batch}) is not a multiple of the mini-batch ({mini_batch}), so "
            "verl pads every step with filler samples."
        )
    if composed.get(f"{ROLLOUT}.max_model_len") is None:
        notes.append(
            f"{ROLLOUT}.max_model_len is not set, so vLLM must hold one request of the "
            "model's whole context. Prompt cap plus response cap is enough."
        )
    return notes
