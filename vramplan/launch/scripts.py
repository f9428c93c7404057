"""Reads a launch script, for whichever framework it starts."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vramplan.core import CannotJudgeError, InputError, VramplanError
from vramplan.core.cards import matching_cards
from vramplan.launch.command import commands
from vramplan.launch.launches import (
    Launch,
    find_launches,
    find_own_programs,
    main_launches,
    only_mentions,
)
from vramplan.launch.other_tools import refuse_their_commands
from vramplan.launch.reading import Reading
from vramplan.launch.shell.faults import faults
from vramplan.launch.shell.slurm import Allocation, read_allocation
from vramplan.launch.shell.syntax import SourceText
from vramplan.launch.shell.trace import Call, Trace, read_source, trace
from vramplan.launch.shell.unknowns import first_unknown, is_known

MAX_LAUNCHES = 200


def read_script(
    path: Path, env: Mapping[str, str], versions: Mapping[str, str] = {}
) -> tuple[Reading, Launch]:
    """The job, and the command that starts it. Of several jobs, the last kind is the one read."""
    return read_text_of_script(read_source(path), env, versions)


def read_text_of_script(
    source: SourceText, env: Mapping[str, str], versions: Mapping[str, str]
) -> tuple[Reading, Launch]:
    allocation = read_allocation(source.text)
    traced = trace(source, allocation.variables() | dict(env))
    refuse_their_commands(traced.calls)
    launches = find_launches(traced.calls)
    if all(launch.kind == "serve" for launch in launches):
        launches += find_own_programs(traced.calls)
    if not launches:
        raise _nothing_launched(source.name, traced)
    main = main_launches(launches)[-1]
    alike = [
        replace(launch, versions=versions) for launch in launches if launch.entry == main.entry
    ]
    if len(alike) > MAX_LAUNCHES:
        raise InputError(
            f"{source.name} starts over {MAX_LAUNCHES} jobs. Check one of them on its own."
        )
    read = [(launch, main.tool.reader().read_launch(launch, env)) for launch in alike]
    # One command may start several kinds of job, where its config says which.
    kind = read[-1][1].kind
    first = next(launch for launch, each in read if each.kind == kind)
    reading = agreed([each for _, each in read if each.kind == kind])
    others = {each.entry: each for each in launches if each.entry != main.entry}
    others |= {each.kind: launch for launch, each in read if each.kind != kind}
    reading = replace(
        reading,
        notes=[*_too_few_visible(reading, main), *reading.notes, *dict.fromkeys(traced.notes)],
        problems=[*faults(source, traced), *reading.problems],
    )
    return _with_allocation(_with_others(reading, main, others, traced), allocation), first


def _with_others(
    reading: Reading, main: Launch, others: Mapping[str, Launch], traced: Trace
) -> Reading:
    """Other jobs, and servers that may share the GPUs, withhold approval."""
    servers = {name: each.call for name, each in others.items() if each.kind == "serve"}
    servers |= {
        f"SGLang server at {call.command.span}": call
        for call in filter(_serves_sglang, traced.calls)
    }
    unjudged = [name for name in others if name not in servers]
    unjudged += [name for name, call in servers.items() if _may_share_gpus(call, main.call)]
    notes = [f"The script also starts {n}; that and its memory were not judged." for n in others]
    return replace(
        reading,
        notes=reading.notes + notes,
        unmodelled=[*reading.unmodelled, *(f"the script's {name}" for name in unjudged)],
    )


def _serves_sglang(call: Call) -> bool:
    return "sglang.launch_server" in call.texts and not only_mentions(call)


def _may_share_gpus(server: Call, trainer: Call) -> bool:
    """Whether nothing sends the server to other GPUs, or to another node."""
    if {"srun", "ssh"}.intersection(server.texts):
        return False
    ours, theirs = trainer.devices, server.devices
    return not (ours and theirs and ours.isdisjoint(theirs))


def _too_few_visible(reading: Reading, launch: Launch) -> list[str]:
    """A note, since a Ray cluster that is already up has its own view of the GPUs."""
    visible, per_node = launch.call.devices, (reading.gpu_count or 0) // (reading.nodes or 1)
    if not visible or len(visible) >= per_node or not all(map(is_known, visible)):
        return []
    return [
        f"The job uses {per_node} GPUs a node, but CUDA_VISIBLE_DEVICES shows it {len(visible)}."
    ]


def _nothing_launched(name: str, traced: Trace) -> VramplanError:
    for call in traced.calls:
        words = call.texts
        module = words[words.index("-m") + 1] if "-m" in words[:-1] else ""
        if module.startswith(("sglang", "megatron")) or words[0] == "sglang":
            return CannotJudgeError(
                f"{call.command.span} starts {module or 'sglang'}, which is not modelled."
            )
        if not is_known(module):
            return InputError(
                f"{call.command.span}: the module is not known: {first_unknown(module)}."
            )
    return InputError(
        f"{name} starts nothing that vramplan knows: "
        f"{'; '.join(tool.entry_points for tool in commands())}. For a program of your own, check "
        "its YAML, or describe the job to `vramplan suggest`."
        + "".join(f"\n{note}" for note in dict.fromkeys(traced.notes))
    )


def agreed(readings: list[Reading]) -> Reading:
    """A sweep, or both sides of an undecided `if`: what differs is for the user to choose."""
    facts: list[dict[str, Any]] = [
        {**each.settings, "model": each.model, "gpu_count": each.gpu_count} for each in readings
    ]
    unresolved = {name: why for each in readings for name, why in each.unresolved.items()}
    for name in dict.fromkeys(name for fact in facts for name in fact):
        values = list(dict.fromkeys(str(fact.get(name)) for fact in facts))
        if len(values) > 1 and name != "total_training_steps":  # as where a run is resumed
            choices = " or ".join(values[:6])
            unresolved.setdefault(name, f"{name}: the script has launches with {choices}")
    return replace(readings[0], unresolved=unresolved)


def _with_allocation(reading: Reading, allocation: Allocation) -> Reading:
    cards = matching_cards(allocation.gpu_type) if allocation.gpu_type else []
    reading = replace(
        reading,
        card=cards[0].name if len(cards) == 1 else reading.card,
        cpus=allocation.cpus or reading.cpus,
        host_memory_mib=allocation.memory_mib or reading.host_memory_mib,
    )
    if not (allocation.gpus and allocation.nodes):
        return reading
    allocated = allocation.gpus * allocation.nodes
    if reading.gpu_count is None:
        return replace(reading, gpu_count=allocated, nodes=allocation.nodes)
    per_node = reading.gpu_count // (reading.nodes or allocation.nodes)
    if reading.gpu_count <= allocated and per_node <= allocation.gpus:
        return reading
    # A note, since sbatch's own flags overrule these lines.
    warning = (
        f"The job uses {reading.gpu_count} GPUs, but the #SBATCH lines ask for "
        f"{allocation.nodes} x {allocation.gpus}. It will not start unless sbatch is given more."
    )
    return replace(reading, notes=[warning, *reading.notes])
