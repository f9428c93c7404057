"""NeMo RL cannot run here; its config language, OmegaConf with Hydra's overrides, can."""

import operator

import pytest
from omegaconf import OmegaConf

import vramplan
from tests import launching
from tests.frameworks.nemo_rl.examples import QWEN, applied, base_text, example_text
from vramplan import Hardware, Job, planner
from vramplan.core.errors import CannotJudgeError, InputError
from vramplan.frameworks.nemo_rl import read as nemo_rl
from vramplan.frameworks.nemo_rl.config import NemoConfig
from vramplan.frameworks.nemo_rl.memory import footprint

H100S = Hardware("H100-80GB", 8)


@pytest.fixture(scope="module", autouse=True)
def resolvers():
    for name, function in {
        "mul": operator.mul,
        "add": operator.add,
        "div": operator.truediv,
        "max": max,
    }.items():
        OmegaConf.register_new_resolver(name, function, replace=True)


@pytest.mark.parametrize("kind", ["dpo", "rm", "sft", "grpo", "ppo"])
@pytest.mark.parametrize("lora_rank", [0, 16])
def test_overrides_apply_and_read_back_as_the_same_memory(kind, lora_rank, tmp_path):
    hardware = H100S.replace(cpus=64)
    job = vramplan.suggest(Job(kind, QWEN, "nemo-rl", lora_rank=lora_rank), hardware).tuned_job
    config = applied(example_text(kind), launching.overrides(job, hardware))
    OmegaConf.save(config, tmp_path / "tuned.yaml")

    reading = nemo_rl.read(tmp_path / "tuned.yaml", {})

    assert config.data.num_workers == 7
    assert config.policy.train_global_batch_size % (8 * config.policy.train_micro_batch_size) == 0
    assert (reading.kind, reading.gpu_count, reading.problems) == (kind, 8, [])
    again = Job(kind, reading.model, "nemo-rl", **reading.settings)
    assert footprint(again, hardware).terms == footprint(job, hardware).terms


def test_a_trial_is_short_padded_and_writes_only_to_scratch(tmp_path):
    scratch, job = tmp_path / "a=b c", Job("dpo", QWEN, "nemo-rl")
    config = applied(base_text("dpo"), launching.trial_overrides(job, H100S, scratch))

    assert (config.dpo.max_num_steps, config.dpo.val_at_start) == (2, False)
    assert config.policy.make_sequence_length_divisible_by == 1024
    assert not (config.checkpointing.enabled or config.logger.wandb_enabled)
    assert config.checkpointing.checkpoint_dir.startswith(str(scratch))

    log = tmp_path / "log"
    steps = [f"===== Step {step}/2 =====\nTraining Results:\n" for step in (1, 2)]
    log.write_text("".join(steps))
    assert "never reached it" in launching.trial_doubt(job, log, scratch)
    (scratch / "nemo-logs").mkdir(parents=True)
    assert launching.trial_doubt(job, log, scratch) is None
    log.write_text(steps[0])
    assert "does not show" in launching.trial_doubt(job, log, scratch)

    log.write_text("  • Total step time: 9.00s\n  • Total step time: 1.50s\n", encoding="utf-8")
    step = job.tool.trial().timed(job, H100S, log, scratch)
    pairs = config.policy.train_global_batch_size
    assert (step.job.settings.train_batch_size, *step[1:]) == (pairs, 1.5, pairs * 2 * 1024)


@pytest.mark.parametrize(
    "expression",
    [
        "${a.b}",
        "${.sibling}",
        "${..top}",
        "${mul:${a.b}, ${add:${top}, 1}}",
        "${div:${a.b},4}",
        "${max:${a.b}, 2.5}",
        "runs/${top}-${a.b}",
        "${oc.env:VRAMPLAN_NOT_SET,7}",
    ],
)
def test_interpolations_agree_with_omegaconf(expression, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(f"top: 3\na:\n  b: 8\n  sibling: ${{top}}\n  value: '{expression}'")
    ours = NemoConfig(path, {}, {}).get("a.value")
    assert str(ours) == str(OmegaConf.load(path).a.value)


def test_a_recipe_inherits_and_references_follow_it(read):
    reading = read("policy: {train_micro_batch_size: 2}\ncluster: {gpus_per_node: 4, num_nodes: 2}")
    assert (reading.model, reading.gpu_count, reading.nodes) == (QWEN, 8, 2)
    assert reading.settings["rollout_logprob_micro_batch"] == 2
    assert (reading.unmodelled, reading.unresolved) == ([], {})


def test_a_packing_budget_counts_only_where_it_is_its_own(read):
    assert "train_mb_tokens" not in read("policy: {sequence_packing: {enabled: true}}").settings
    own = read("policy: {sequence_packing: {enabled: true, train_mb_tokens: 9000}}")
    assert own.settings["train_mb_tokens"] == 9000


def test_dpo_refuses_packing(read):
    job = read("policy: {sequence_packing: {enabled: true}}", "dpo").job()
    (problem,) = planner.problems(job, H100S)
    assert "DPO refuses packing" in problem


@pytest.mark.parametrize(
    "text",
    [
        "policy: {dtensor_cfg: {enabled: false}}",
        "policy: {generation: {backend: trtllm}}",
        "policy: {generation: {vllm_cfg: {pipeline_parallel_size: 2}}}",
        "on_policy_distillation: {enabled: true}",
        "data: {default: {env_name: reward_model}}",
        "teachers: [{model_name: other}]",
    ],
)
def test_what_is_not_modelled_gets_no_verdict(read, text):
    with pytest.raises(CannotJudgeError):
        read(text)


def test_an_unknown_value_is_named_and_can_be_given(read):
    text = (
        "policy: {model_name: '${oc.env:MODEL}', train_micro_batch_size: '${.logprob_batch_size}'}"
    )
    unresolved = read(text).unresolved
    assert "--env MODEL=" in unresolved["model"]
    assert "circle" in unresolved["actor_micro_batch"]
    assert read(text, env={"MODEL": "mine"}).model == "mine"


def test_references_that_double_at_every_level_are_refused(read):
    levels = "".join(f"l{n + 1}: ${{l{n}}}${{l{n}}}\n" for n in range(30))
    reading = read(f"l0: ha\n{levels}policy: {{model_name: '${{l30}}'}}")
    assert "over the limit" in reading.unresolved["model"]


@pytest.mark.parametrize(("base", "said"), [("self.yaml", "circle"), ("gone.yaml", "not there")])
def test_defaults_that_cannot_be_followed(base, said, tmp_path):
    (tmp_path / "self.yaml").write_text(f"defaults: {base}")
    with pytest.raises(InputError, match=said):
        nemo_rl.read(tmp_path / "self.yaml", {})


def test_the_examples_validation_batch_is_raised_to_split_over_the_gpus():
    config = applied(
        base_text("dpo"),
        launching.overrides(Job("dpo", QWEN, "nemo-rl"), H100S.replace(gpu_count=16)),
    )
    assert config.dpo.val_global_batch_size == 16
