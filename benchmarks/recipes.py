"""`check` on published launch scripts and configs: how many get a verdict, and which.

--recipes is a table of `repo`, `commit` and `path`; --checkouts has each repository at that commit,
as OWNER/NAME. `check` is given the card alone, and a stand-in where the model is out of reach.
A rule that is broken with a stand-in counts as no verdict.
"""

import contextlib
import csv
import json
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.harness import MissingInputError, Options, Result
from vramplan import CannotJudgeError, Hardware, Job, Predictor, VramplanError
from vramplan.core.cards import find_card
from vramplan.core.models import catalog
from vramplan.workflow.check import Check
from vramplan.workflow.check_input import read_file

USUAL_CARD, USUAL_GPUS = "H100-80GB", 8
STAND_IN, STAND_IN_WITH_EXPERTS = "Qwen/Qwen3-8B", "Qwen/Qwen3-30B-A3B"
# Chosen, as the data is not at hand: of the cap, the mean response and the longest row.
RESPONSE_SHARE, ROW_SHARE, PROMPT_TOKENS = 0.25, 0.5, 300
_OTHER_MODELS = ("critic_model", "reward_model", "teacher_model")
_CARD = re.compile(r"(?i)(?<![a-z0-9])(h100|h200|h800|h20|gb200|b200|a800)(?![a-z0-9])")
# NeMo RL's recipes are named for their nodes and GPUs: 4 GPUs a node are GB200s, 8 are H100s.
_NODES = re.compile(r"-\d+n(\d)g\b")
_SPLIT_EXPERTS = ("train_ep_size", "rollout_ep_size")
_OTHER_MAKERS = re.compile(r"(?i)npu|ascend")


@dataclass
class Judged:
    repo: str
    path: str
    status: int
    reason: str = ""
    framework: str = ""
    model: str = ""
    names_hardware: bool = False
    """And its own model was used, so that the verdict is on the job that its authors ran."""
    realistic_label: str = ""
    realistic_peak_mib: float = 0
    limiting_stage: str = ""


def measure(options: Options) -> Iterator[Result]:
    if not (options.recipes and options.checkouts):
        raise MissingInputError("recipes needs --recipes and --checkouts.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    with options.recipes.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))[:: 20 if options.quick else 1]
    judged = [judge(options.checkouts, row["repo"], row["path"]) for row in rows]
    by_repo = defaultdict(Counter)
    for each in judged:
        print(json.dumps(asdict(each)), file=sys.stderr)
        by_repo[each.repo][each.status] += 1
    for repo, statuses in by_repo.items():
        print(f"{repo:28} by status: {dict(sorted(statuses.items()))}", file=sys.stderr)
    verdicts = sum(each.status < 2 for each in judged)
    yield Result("recipes: given a verdict", (verdicts / len(judged),), "share", 0.75)
    if named := [each for each in judged if each.names_hardware]:
        failing = sum(each.realistic_label == "memory_failure" for each in named) / len(named)
        bench = f"recipes: of the {len(named)} that name their hardware, labelled a failure"
        yield Result(bench, (failing,), "share", 0.1, False)


def judge(checkouts: Path, repo: str, path: str) -> Judged:
    """From the repository's root, where its scripts are started."""
    try:
        with contextlib.chdir(checkouts / repo):
            return _judge(repo, path)
    except VramplanError as error:
        return Judged(repo, path, error.exit_status, str(error))


def _judge(repo: str, path: str) -> Judged:
    file, predictor = read_file(Path(path), {}), Predictor.load(learned=False)
    file.require(["model"])
    reading, own_model = file.reading, _reachable(file.reading.model or "")
    card = reading.card or _named_card(path)
    gpu_count = reading.gpu_count or USUAL_GPUS
    hardware = Hardware(card or USUAL_CARD, gpu_count, nodes=reading.nodes)
    has_experts = any(reading.settings.get(name, 1) > 1 for name in _SPLIT_EXPERTS)
    stand_in = STAND_IN_WITH_EXPERTS if has_experts else STAND_IN
    job = reading.job(own_model or stand_in)
    others = {name: _reachable(job.given[name]) for name in _OTHER_MODELS if name in job.given}
    job = job.replace(**{name: model or STAND_IN for name, model in others.items()})
    check = Check(file, job, hardware, predictor)
    realistic = predictor.predict(_at_realistic_lengths(check.job), check.hardware)
    may_be_the_stand_ins_fault = check.problems and not own_model
    return Judged(
        repo,
        path,
        CannotJudgeError.exit_status if may_be_the_stand_ins_fault else check.status,
        " ".join(check.problems or check.doubts),
        reading.framework,
        own_model or f"stand-in for {reading.model}",
        bool(card and own_model and reading.gpu_count and all(others.values()))
        and not _OTHER_MAKERS.search(path),
        realistic.label,
        realistic.peak_mib,
        realistic.limiting_stage,
    )


def _reachable(model: str) -> str | None:
    """The catalog's entry of that name, also where a script has it in a folder."""
    ending = model.rstrip("/").rpartition("/")[2].lower()
    return next((name for name in catalog() if name.lower().endswith(f"/{ending}")), None)


def _named_card(path: str) -> str | None:
    if found := _CARD.search(path):
        return find_card(found[1]).name
    found = _NODES.search(path)
    return found and ("GB200" if found[1] == "4" else USUAL_CARD)


def _at_realistic_lengths(job: Job) -> Job:
    settings = job.settings
    if job.applies("max_length"):
        return job.unless_given({"longest_length": round(ROW_SHARE * settings.max_length)})
    if not job.applies("max_response_length"):
        return job
    return job.unless_given(
        {
            "mean_prompt_length": min(PROMPT_TOKENS, settings.max_prompt_length),
            "mean_response_length": RESPONSE_SHARE * settings.max_response_length,
        }
    )
