"""Each tool's own parser and validation accept what is printed, and what `check` patches."""

import importlib
import json
import shlex
import subprocess
from pathlib import Path

import pytest

from tests import launching
from tests.contract.cases import HARDWARE, LAUNCHED_JOBS, changes, plans
from tests.frameworks.llama_factory import oracle
from tests.frameworks.nemo_rl.examples import REQUIRED_FOR_LORA, applied, composed
from tests.pinned import HAS_PINNED_TRANSFORMERS
from vramplan import Hardware, Job, planner

pytestmark = pytest.mark.slow


def words_of(script):
    """As bash hands them to the program."""
    programs = ("python", "torchrun", "trl", "vllm", "llamafactory-cli")
    stubs = "".join(f'{name}() {{ printf "%s\\0" "$@"; }}\n' for name in programs)
    printed = subprocess.run(["bash", "-c", stubs + script], capture_output=True, check=True)
    return printed.stdout.decode().split("\0")[:-1]


def trl_refusal(words):
    """Its dataclasses are built for the CPU, so without the sharding, whose JSON is parsed here."""
    parser = importlib.import_module(f"trl.scripts.{words[0]}").make_parser()
    flags = words[words.index("--model_name_or_path") :]
    parsed, unknown = parser.parse_known_args(flags)
    for name in ("fsdp_config", "deepspeed", "accelerator_config"):
        if isinstance(text := getattr(parsed, name), str):
            json.loads(text)
    options = {
        each.value for each in importlib.import_module("transformers.trainer_utils").FSDPOption
    }
    if parsed.fsdp not in (None, True) and not options.issuperset(parsed.fsdp.split()):
        return f"--fsdp {parsed.fsdp} names no strategy"
    groups = shlex.join(flags).replace(" --", "\n--").splitlines()
    local = [each for each in groups if not each.startswith(("--fsdp", "--deepspeed"))]
    parser.parse_args_and_config([*shlex.split(" ".join(local)), "--use_cpu", "--output_dir", "o"])
    return unknown or None


def nemo_refusal(words):
    policy = applied(composed(Path(words[2])), words[3:]).policy
    adapter = policy.dtensor_cfg.get("lora_cfg", {})
    if adapter.get("enabled") and not adapter.keys() >= REQUIRED_FOR_LORA:
        return f"lora_cfg lacks {REQUIRED_FOR_LORA - adapter.keys()}"
    return None if policy.tokenizer.name == policy.model_name else "another model's tokenizer"


def vllm_refusal(words):
    arguments = pytest.importorskip("vllm.engine.arg_utils")
    parser = arguments.AsyncEngineArgs.add_cli_args(arguments.FlexibleArgumentParser())
    return parser.parse_known_args(["--model", *words[1:]])[1] or None


@pytest.fixture
def refusals(workplace, request):
    def of(framework, scripts):
        commands = list(map(words_of, scripts))
        if framework == "verl":
            launches = [words[words.index("-m") + 2 :] for words in commands]
            name = "sft_trainer_engine" if "sft_trainer" in scripts[0] else "ppo_trainer"
            found = request.getfixturevalue("verl_refusals")(launches, name)
        elif framework == "llama-factory":
            found = oracle.refusals(commands)
        else:
            refusal = {"trl": trl_refusal, "nemo-rl": nemo_refusal, "vllm": vllm_refusal}[framework]
            found = map(refusal, commands)
        return [(why, script) for why, script in zip(found, scripts, strict=True) if why]

    return of


@pytest.mark.parametrize(("framework", "kind"), LAUNCHED_JOBS)
def test_every_printed_command_is_accepted(refusals, framework, kind):
    jobs = [plan.tuned_job for plan in plans(framework, kind)]
    jobs += {
        (name, changed.given[name]): changed for name, _, changed in changes(framework, kind)
    }.values()
    if not HAS_PINNED_TRANSFORMERS:  # A command for that release is not for this one's parser.
        jobs = [job for job in jobs if "transformers_version" not in job.given]
    scripts = list({launching.launch_text(job, HARDWARE): None for job in jobs})
    assert refusals(framework, scripts) == []


@pytest.mark.parametrize(("framework", "kind"), LAUNCHED_JOBS)
def test_a_patched_script_is_accepted_and_fits(cli, refusals, framework, kind):
    job = Job(kind, "Qwen/Qwen2.5-7B-Instruct", framework)
    job = job.replace(**{"strategy": "fsdp2"} if job.applies("use_peft") else {})
    roomy = Hardware("H200", 1 if kind == "serve" else 8)
    script = Path("train.sh")
    script.write_text(launching.launch_text(planner.suggest(job, roomy).tuned_job, roomy) + "\n")
    card = {"dpo": ["--gpu", "L40S"], "rm": ["--gpu", "RTX-5090"]}.get(kind, ["--gpu", "L4"])
    card = ["--gpu", "L40S"] if framework == "verl" else card  # No L4 holds a sync of 7B weights.
    card = ["--gpu", "A100-40GB"] if (framework, kind) == ("verl", "sft") else card
    if (framework, kind) == ("trl", "dpo"):  # Under FSDP2 it gathers its whole reference.
        card = ["--gpu", "A100-80GB"]
    checked = cli("check", script, *card, "--json").json
    assert checked["diff"], (checked["fits"], checked["ways_out"])

    subprocess.run(["patch", script], input=checked["diff"].encode(), check=True)

    gpus = checked["fix"].get("gpu_count", roomy.gpu_count)
    assert cli("check", script, *card, "--gpus", gpus).status == 0
    assert refusals(framework, [script.read_text()]) == []


def test_verl_and_the_rules_agree_on_a_batch_under_sequence_parallelism(verl_refusals):
    gpus = Hardware("H200", 8)
    usual = Job("grpo", "Qwen/Qwen2.5-1.5B-Instruct", sequence_parallel_size=2, actor_micro_batch=1)
    jobs = [usual.replace(train_batch_size=prompts) for prompts in (4, 8)]

    refused = verl_refusals([launching.overrides(job, gpus) for job in jobs])

    assert [bool(why) for why in refused] == [True, False]
    assert [bool(planner.problems(job, gpus)) for job in jobs] == [True, False]
