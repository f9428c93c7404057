"""A verl command line as a job. What it leaves out takes its release's default, not ours."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vramplan.core import CannotJudgeError, Hardware, Job, spelling
from vramplan.core.epochs import Epochs, epochs_of
from vramplan.frameworks.verl import (
    from_keys,
    history,
    ignored,
    keys,
    placement,
    renames,
    strangers,
)
from vramplan.frameworks.verl.compose import Composed, compose
from vramplan.frameworks.verl.export import prefixed
from vramplan.frameworks.verl.respelling import keyless, respelled, version_notes
from vramplan.frameworks.verl.settings import ACTOR, LOAD_FORMAT, ROLLOUT
from vramplan.frameworks.verl.sft import read as sft
from vramplan.launch.edits import hydra_edit
from vramplan.launch.hydra import override
from vramplan.launch.keys import Found
from vramplan.launch.launches import Entry, Launch
from vramplan.launch.reading import Reading
from vramplan.launch.shell.syntax import Span
from vramplan.memory.lengths import cap_tokens

_ENTRY = re.compile(
    r"(?:^|[/.])(main_ppo(?:_\w+)?(?:\.py)?)$"
    r"|^(?:verl\.(?:trainer|experimental)|recipe)\.[\w.]*(?:main|trainer)\w*$"
)
_TRAINS_NOTHING = re.compile(r"main_(?:eval|generation)\w*$")


def recognise(word: str, following: str) -> Entry | None:
    if found := _TRAINS_NOTHING.search(word):
        return Entry("serve", word) if "generation" in found[0] and _ENTRY.search(word) else None
    return Entry(None, word) if _ENTRY.search(word) else None


def edit(launch: Launch, key: str, value: Any) -> tuple[Span | None, str]:
    return hydra_edit(launch, prefixed(key), value)


def read_config(path: Path, raw: Mapping[Any, Any], env: Mapping[str, str]) -> Reading | None:
    if "actor_rollout_ref" in raw:
        raise CannotJudgeError(
            f"{path} is a Hydra config of verl, which is read with the script that starts it. Give "
            "that script, or describe the job to `vramplan suggest` with --set."
        )
    return None


def read_launch(launch: Launch, env: Mapping[str, str]) -> Reading:
    """The launch's job. Its own `kind`, if it has one, holds if it names no estimator or critic."""
    if _TRAINS_NOTHING.search(launch.entry):
        raise CannotJudgeError(
            f"{launch.span}: {launch.entry} only generates, which is not modelled."
        )
    composed = compose(launch)
    is_sft = "sft" in composed.start.tree
    actors = sft.as_actors(composed) if is_sft else composed
    reading = sft.read(actors, launch) if is_sft else _read_rl(composed, launch)
    table = spelling.keys(reading.kind, "verl")
    read_keys = from_keys.read_keys("grpo" if is_sft else reading.kind)
    if not launch.is_lenient:
        ignored.refuse_other_jobs(actors, read_keys)
    unread = set() if "quantization" in reading.settings else {f"{ROLLOUT}.quantization"}
    unmodelled = ignored.unmodelled(actors, reading.kind, read_keys - unread)
    memory_keys = [*sorted(read_keys), keys.MODEL_PATH, keys.GPUS_PER_NODE, keys.NODES]
    memory_keys += keys.UNMODELLED
    if is_sft:
        memory_keys = [actors.spelt(key) for key in memory_keys if key in actors.effective]
        memory_keys += table["max_length"].names
    is_given = "verl_version" in launch.versions
    problems, notes = strangers.findings(composed, memory_keys, is_given)
    is_shown = composed.start.verls is not None or composed.proof
    version = {"verl_version": composed.release} if is_shown and not is_given else {}
    data = composed.get("data.train_files")
    return replace(
        reading,
        settings=reading.settings | version,
        unresolved=reading.unresolved | _other_doubts(actors),
        least_versions=version,
        data=None if data is None or "data.train_files" not in composed.stated else str(data),
        epochs=_epochs(composed),
        problems=[*composed.problems, *problems, *reading.problems],
        unmodelled=list(unmodelled),
        most_growth_mib={e.partition("=")[0]: most for e, most in unmodelled.items() if most},
        notes=[*composed.notes, *version_notes(composed), *notes, *reading.notes],
        # The training engines have other keys, so no edit turns one into the other.
        keyless={
            "strategy",
            *reading.keyless,
            *keyless(composed, table),
        },
        respell=partial(respelled, composed),
    )


def _epochs(composed: Composed) -> Epochs | None:
    """None also where a step may draw more rows than its batch, as when groups are filtered."""
    deciding = ("trainer.total_epochs", "data.train_max_samples")
    drawn = composed.get("data.gen_batch_size") or composed.get("data.train_batch_size")
    is_filtered = composed.get("algorithm.filter_groups.enable")
    if is_filtered or drawn != composed.get("data.train_batch_size"):
        return None
    return None if composed.doubts.keys() & deciding else epochs_of(*map(composed.get, deciding))


def _read_rl(composed: Composed, launch: Launch) -> Reading:
    kind = "ppo" if composed.get("algorithm.adv_estimator") == "gae" else "grpo"
    if (has_critic := composed.get("critic.enable")) is not None:
        kind = "ppo" if has_critic else "grpo"
    elif not any(key.startswith(("algorithm.adv_estimator", "critic.")) for key in composed.stated):
        kind = launch.kind or kind
    found = _settings(composed, kind)
    settings, unresolved = found.settings, found.unresolved
    gpu_count, nodes = _gpus(composed, unresolved)
    if gpu_count and (separate := placement.separate_gpus(settings)):
        gpu_count, nodes = gpu_count + separate, None
    micro_batches = _needed_micro_batches(settings, kind)
    totals = _over_all_gpus(composed, micro_batches, found)
    problems, repairs = _broken_rules(composed, settings, micro_batches)
    model = composed.values.get(keys.MODEL_PATH)
    return Reading(
        framework="verl",
        kind=kind,
        model=None if model is None else str(model),
        settings=settings,
        stated=found.stated,
        gpu_count=gpu_count,
        nodes=nodes,
        unresolved=unresolved,
        missing={
            name: f"verl refuses to start without {key}, unless use_dynamic_bsz is on."
            for name, key in micro_batches.items()
            if name not in settings and name not in totals
        },
        late_defaults=partial(_late_defaults, composed, totals),
        late_problems=partial(_unshared, {micro_batches[name]: totals[name] for name in totals}),
        problems=problems,
        repairs=repairs,
        notes=_surprises(composed, settings, kind),
    )


def _settings(composed: Composed, kind: str) -> Found:
    found = from_keys.settings(kind, composed)
    settings, unresolved = found.settings, found.unresolved
    if composed.get(f"{ROLLOUT}.quantization") not in (None, "fp8"):  # Listed as not modelled.
        unresolved.pop("quantization", None)
        settings.pop("quantization", None)
    if settings.get("use_kl_in_reward"):
        settings["use_kl_reference"] = True
    if settings.get("critic_model") == composed.get(keys.MODEL_PATH):
        settings.pop("critic_model", None)
    if composed.doubts.get("critic.model.path", "") == composed.doubts.get(keys.MODEL_PATH):
        # The same unknown in both places: --model then stands for both.
        unresolved.pop("critic_model", None)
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
        names[key]: f"{composed.spelt(key) or 'a whole argument'}: {why}"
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


def _over_all_gpus(composed: Composed, needed: Mapping[str, str], found: Found) -> dict[str, int]:
    """The micro-batches that the script counts over all GPUs, which are known only later."""
    totals = {}
    for name, key in needed.items():
        old_key = key.removesuffix("_per_gpu")
        if not composed.counts_over_all_gpus(old_key):
            continue
        found.settings.pop(name, None)  # The critic's follows the old key, and is divided too.
        found.unresolved.pop(name, None)
        found.stated.add(name)
        if type(total := composed.get(old_key)) is int and total > 0:
            totals[name] = total
        else:
            why = composed.doubts.get(old_key, f"{total!r} is not a count")
            found.unresolved[name] = f"{old_key}: {why}"
    return totals


def _late_defaults(
    composed: Composed, totals: Mapping[str, int], job: Job, hardware: Hardware
) -> dict[str, Any]:
    is_capped = composed.is_before(history.SERVERS_ONLY)
    context_tokens = job.settings.max_positions or job.shape.max_positions
    defaults = {"max_model_len": cap_tokens(job) if is_capped else context_tokens}
    for name, total in totals.items():
        share = max(1, total // renames.data_parallel_ranks(job, hardware))
        defaults[name] = share * composed.samples_in_micro_batch(name, job)
    return defaults


def _unshared(totals: Mapping[str, int], job: Job, hardware: Hardware) -> list[str]:
    ranks = renames.data_parallel_ranks(job, hardware)
    return [
        f"{key.removesuffix('_per_gpu')}={total} counts over all GPUs, and leaves none for each of "
        f"{ranks}. Raise it to {ranks}."
        for key, total in totals.items()
        if total < ranks
    ]


def _broken_rules(
    composed: Composed, settings: dict[str, Any], micro_batches: dict[str, str]
) -> tuple[list[str], dict[str, Any]]:
    """Rules on keys that are not settings; `planner.problems` has those on settings."""
    broken: list[tuple[str, str, Any]] = []
    verl = f"verl {composed.release}"
    for key in micro_batches.values():
        old_key = key.removesuffix("_per_gpu")
        if composed.get(old_key) is not None and not composed.counts_over_all_gpus(old_key):
            why = f"verl refuses {old_key} beside {key}."
            broken.append(
                (why if key in composed.stated else f"{verl} needs {key}.", old_key, None)
            )
    if composed.get(keys.ENGINE) is None and keys.ENGINE not in composed.doubts:
        broken.append((f"{verl} has no default for {keys.ENGINE}.", keys.ENGINE, "vllm"))
    is_recent = not composed.is_before(history.SERVERS_ONLY)
    if is_recent and composed.get(mode := f"{ROLLOUT}.mode") == "sync":
        broken.append((f"{verl} has removed {mode}=sync.", mode, "async"))
    if composed.get(stages := f"{ROLLOUT}.pipeline_model_parallel_size") not in (None, 1):
        broken.append((f"verl has no {stages} above 1 for vLLM.", stages, 1))
    has_section = any(key.startswith(f"{ACTOR}.megatron.") for key in composed.base)
    picks_engine = composed.start.tree == "rl" and not composed.is_before(history.ENGINE_WORKERS)
    if settings.get("strategy") == "megatron" and picks_engine and not has_section:
        why = "strategy=megatron alone leaves the actor with FSDP's config."
        broken.append((why, "model_engine", "megatron"))
    experts = f"{ROLLOUT}.expert_parallel_size"
    sizes = [composed.get(f"{ROLLOUT}.{kind}_parallel_size") for kind in ("tensor_model", "data")]
    if all(isinstance(size, int) for size in sizes):
        engine_gpus = sizes[0] * sizes[1]
        if composed.get(experts) not in (None, 0, 1, engine_gpus):
            why = "verl wants a rollout's experts split over all the GPUs of an engine, or none."
            broken.append((why, experts, engine_gpus))
    is_dynamic = settings.get("use_dynamic_bsz")
    follower = f"{ROLLOUT}.log_prob_use_dynamic_bsz"
    differs = is_dynamic is not None and composed.get(follower) not in (None, is_dynamic)
    if differs and not composed.is_before(history.ENGINE_WORKERS):
        broken.append((f"{follower} must equal {ACTOR}.use_dynamic_bsz.", follower, is_dynamic))
    summons_layers = settings.get("lora_rank") and settings.get("layered_summon")
    summons_layers = summons_layers and settings.get("strategy") != "megatron"
    if summons_layers and str(composed.get(LOAD_FORMAT)).startswith("dummy"):
        why = "With LoRA, layered_summon needs vLLM to load real weights, or the first sync fails."
        broken.append((why, LOAD_FORMAT, "safetensors"))
    problems = [f"{why} Set {override(key, value)}." for why, key, value in broken]
    return problems, {key: value for _, key, value in broken}


def _surprises(composed: Composed, settings: dict[str, Any], kind: str) -> list[str]:
    """Defaults that cost memory and that people seldom mean."""
    notes = []
    if kind == "ppo" and "algorithm.adv_estimator" not in composed.stated:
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
    is_recent = not composed.is_before(history.SERVERS_ONLY)
    if is_recent and composed.get(f"{ROLLOUT}.max_model_len") is None:
        notes.append(
            f"{ROLLOUT}.max_model_len is not set, so the engine must hold one request of the "
            "model's whole context. Prompt cap plus response cap is enough."
        )
    caps = sum(settings.get(f"max_{part}_length", 0) for part in ("prompt", "response"))
    if is_recent and (settings.get("max_model_len") or caps) < caps:
        notes.append(
            f"{ROLLOUT}.max_model_len is below the two caps together ({caps}). Responses are cut "
            "short, and a prompt that fills it stops the run."
        )
    loop = composed.get(f"{ROLLOUT}.agent.default_agent_loop") or "single_turn_agent"
    if composed.get(f"{ROLLOUT}.multi_turn.enable") or loop != "single_turn_agent":
        notes.append(
            "A multi-turn rollout is judged as one long response: max_response_length caps all "
            "turns and tool outputs together, and mean_response_length must count them all."
        )
    return notes
