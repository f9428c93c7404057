"""Options that several commands share, and what they turn into."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

import click

from vramplan.core import DECLARATIONS, Hardware, InputError, Job
from vramplan.core.framework import MODULES
from vramplan.core.settings.declare import BUILTIN
from vramplan.core.units import parse_size_mib

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, allow_dash=True)

# Settings with a flag of their own, and the flag's other spellings.
_SETTING_FLAGS = {
    "lora_rank": (),
    "train_batch_size": (),
    "max_prompt_length": (),
    "max_response_length": ("--max-new-tokens",),
    "max_length": (),
    "max_model_len": (),
    "rollout_n": ("--n",),
    "temperature": (),
    "top_p": (),
    "seed": (),
    "dtype": (),
    "adapter": (),
    "column": (),
    "num_workers": (),
}

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
set_option = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Pin a setting, by our name or the framework's. `vramplan settings` lists them.",
)
trust_option = click.option(
    "--trust-remote-code", is_flag=True, help=DECLARATIONS["trust_remote_code"].doc
)
framework_option = click.option(
    "--for",
    "framework",
    metavar="|".join(MODULES),
    help="The framework. Default: the first of these that has the job.",
)
devices_option = click.option(
    "--devices", metavar="LIST", help="This machine's devices: 0,1 or cpu:2 (two CPU workers)."
)
memory_option = click.option("--memory", metavar="SIZE", help="A cap for each device: 2GiB.")
margin_option = click.option(
    "--margin",
    metavar="SIZE",
    help="To keep free on each device: 1GiB or 10%. Default: 2,048 MiB; 10% of a card under "
    "20 GiB; 5% on the CPU.",
)


def stack(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def setting_flags(*names: str) -> Callable[[F], F]:
    """`--lora-rank` and the like. Each arrives as a keyword named after its setting."""
    return stack(
        *(
            click.option(
                f"--{name.replace('_', '-')}",
                *_SETTING_FLAGS[name],
                name,
                metavar="VALUE",
                help=DECLARATIONS[name].doc,
            )
            for name in names
        )
    )


def planning_options(function: F) -> F:
    """What `suggest` and `check` share. Collect them with `PlanningOptions.take`."""
    return stack(
        click.option("--model", metavar="ID|FOLDER", help="A hub id or a model's folder."),
        click.option(
            "--gpu",
            "cards",
            multiple=True,
            metavar="CARD",
            help="A card (A100-40GB) or a size (24GiB); several are compared. Default: this "
            "machine's GPUs.",
        ),
        click.option("--gpus", metavar="N|auto", help="GPUs on all nodes; auto finds the fewest."),
        click.option("--nodes", type=click.IntRange(1), help="Default: 8 GPUs to a node."),
        click.option("--cpus", type=click.IntRange(1), help="Cores of one target node."),
        click.option("--host-memory", metavar="SIZE", help="RAM of one target node."),
        devices_option,
        memory_option,
        margin_option,
        click.option("--data", type=PATH, help="The job's input, to measure real token lengths."),
        framework_option,
        set_option,
        setting_flags(*_SETTING_FLAGS),
        trust_option,
    )(function)


def read_assignments(assignments: Iterable[str], option: str = "--set") -> dict[str, str]:
    """`KEY=VALUE` items as a mapping; the last of a key wins, as in the frameworks."""
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{option} {assignment!r} is not of the form KEY=VALUE.")
        values[key.strip()] = value
    return values


def apply_settings(job: Job, assignments: Iterable[str], **flags: Any) -> Job:
    """The job with `--set` and the flags that were given; a clash between them is an error."""
    assigned = read_assignments(assignments)
    flagged = {name: value for name, value in flags.items() if value not in (None, False, ())}
    by_flag = job.replace(**flagged)
    by_set = job.replace(**assigned)
    for name in {job.setting_name(key) for key in assigned} & flagged.keys():
        if by_set.given[name] != by_flag.given[name]:
            raise InputError(f"{name} has one value in --set and another in its flag. Keep one.")
    return by_set.replace(**flagged)


def with_margin(hardware: Hardware, margin: str | None) -> Hardware:
    """`--margin` as a size, bare MiB, or a share of the capacity."""
    if margin is None:
        return hardware
    if percent := re.fullmatch(r"(\d{1,2}(?:\.\d+)?) ?%", margin.strip()):
        return hardware.replace(margin_mib=round(hardware.capacity_mib * float(percent[1]) / 100))
    return hardware.replace(margin_mib=parse_size_mib(margin, needs_unit=False))


def size_mib(text: str | None) -> int | None:
    return None if text is None else parse_size_mib(text)


@dataclass(frozen=True)
class PlanningOptions:
    model: str | None
    cards: tuple[str, ...]
    gpus: str | None
    nodes: int | None
    cpus: int | None
    host_memory: str | None
    devices: str | None
    memory: str | None
    margin: str | None
    data: Path | None
    framework: str | None
    assignments: tuple[str, ...]
    flags: dict[str, Any]

    @classmethod
    def take(cls, options: dict[str, Any]) -> "PlanningOptions":
        """From click's keywords. `--set gpu_count=4` and `device=` stand for --gpus and --gpu."""
        own = {field.name: options[field.name] for field in fields(cls) if field.name != "flags"}
        flags = {name: options[name] for name in (*_SETTING_FLAGS, "trust_remote_code")}
        assigned = read_assignments(own["assignments"])
        own["gpus"] = assigned.pop("gpu_count", own["gpus"])
        own["model"] = assigned.pop("model", own["model"])
        if "device" in assigned:
            own["cards"] = (assigned.pop("device"),)
        own["cards"] = tuple(card for cards in own["cards"] for card in cards.split(","))
        own["assignments"] = tuple(f"{key}={value}" for key, value in assigned.items())
        return cls(**own, flags=flags)

    @property
    def wants_fewest_gpus(self) -> bool:
        return (self.gpus or "").strip().lower() == "auto"

    @property
    def gpu_count(self) -> int | None:
        if self.gpus is None or self.wants_fewest_gpus:
            return None
        try:
            return int(self.gpus)
        except ValueError:
            raise InputError(f"--gpus {self.gpus!r} is not a whole number or `auto`.") from None

    def apply_to(self, job: Job) -> Job:
        return apply_settings(job, self.assignments, **self.flags)

    def targets(self, kind: str) -> list[Hardware]:
        """One for each --gpu, else this machine. Its cores and RAM count only in that case."""
        if self.cards and self.devices:
            raise InputError("--gpu names a card and --devices this machine's own. Give one.")
        described = {
            "nodes": self.nodes,
            "cpus": self.cpus,
            "host_memory_mib": size_mib(self.host_memory),
            "memory_mib": size_mib(self.memory),
        }
        known = {name: value for name, value in described.items() if value is not None}
        count = (self.nodes or 1) if self.gpu_count is None else self.gpu_count
        targets = [Hardware(card, count) for card in self.cards] or [self._this_machine(kind)]
        return [with_margin(hardware.replace(**known), self.margin) for hardware in targets]

    def _this_machine(self, kind: str) -> Hardware:
        from vramplan.devices import has_gpu, local_hardware

        if self.devices is None and kind not in BUILTIN and not has_gpu():
            raise InputError(
                f"This machine has no GPU to plan {kind} for. Name the target, as in "
                "--gpu A100-80GB --gpus 8, or plan for the CPU with --devices cpu."
            )
        local = local_hardware(self.devices, size_mib(self.memory))
        count = local.gpu_count * (self.nodes or 1) if self.gpu_count is None else self.gpu_count
        if count <= local.gpu_count and (self.nodes or 1) == 1:
            return local.replace(gpu_count=count, devices=local.devices[:count])
        if local.is_cpu:
            raise InputError(
                f"--gpus {count} needs a card: add --gpu, or use --devices cpu:{count}."
            )
        return local.replace(gpu_count=count, devices=(), occupied_mib=0)
