"""Options that several commands share, and what they turn into."""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import repeat
from pathlib import Path
from typing import Any, TypeVar

import click

from vramplan.core import DECLARATIONS, Hardware, InputError, Job
from vramplan.core.cards import find_card
from vramplan.core.files import read_text
from vramplan.core.framework import MODULES
from vramplan.core.settings.declare import BUILTIN
from vramplan.core.units import parse_price, parse_size_mib

logger = logging.getLogger(__name__)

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
    "engine": (),
    "temperature": (),
    "top_p": (),
    "top_k": (),
    "min_p": (),
    "repetition_penalty": (),
    "seed": (),
    "dtype": (),
    "adapter": (),
    **dict.fromkeys(("column", "template", "chosen_column", "rejected_column"), ()),
    **dict.fromkeys(("split", "subset", "limit"), ()),
    "num_workers": (),
}


def read_with(read: Callable[[Any], object]) -> Callable[[click.Context, object, Any], object]:
    """An option's callback: the command gets what `read` makes of a value that was given."""
    return lambda _context, _option, value: None if value is None else read(value)


def read_assignments(assignments: Iterable[str], option: str = "--set") -> dict[str, str]:
    """`KEY=VALUE` items as a mapping; the last of a key wins, as in the frameworks."""
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{option} {assignment!r} is not of the form KEY=VALUE.")
        values[key.strip()] = value
    return values


def _rubric(file: Path) -> str:
    if rubric := read_text(file.expanduser()).strip():
        return rubric
    raise InputError(f"{file} is empty. Write in it what makes an answer good.")


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
set_option = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    callback=read_with(read_assignments),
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
judge_option = click.option(
    "--judge",
    "rubric",
    type=PATH,
    metavar="RUBRIC.txt",
    callback=read_with(_rubric),
    help="score: have a chat model rate each answer by this text.",
)
devices_option = click.option(
    "--devices", metavar="LIST", help="This machine's devices: 0,1 or cpu:2 (two CPU workers)."
)
_size_option = partial(click.option, metavar="SIZE", callback=read_with(parse_size_mib))
memory_option = _size_option("--memory", "memory_mib", help="A cap for each device: 2GiB.")
margin_option = click.option(
    "--margin",
    metavar="SIZE",
    help="To keep free on each device: 1GiB or 10%. Default: 2,048 MiB; 10% of a card under "
    "20 GiB; 5% on the CPU.",
)


def stack(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    """One decorator that does what these do when written above each other."""
    return lambda function: reduce(lambda inner, outer: outer(inner), decorators[::-1], function)


def setting_flags(*names: str) -> Callable[[F], F]:
    """Flags such as `--lora-rank`. Each arrives as a keyword named after its setting."""

    def flag(name: str) -> Callable[[F], F]:
        spellings = f"--{name.replace('_', '-')}", *_SETTING_FLAGS[name]
        return click.option(*spellings, name, metavar="VALUE", help=DECLARATIONS[name].doc)

    return stack(*map(flag, names))


output_options = stack(
    click.option("--overwrite", is_flag=True, help="Replace an existing output."), json_option
)
# What `suggest` and `check` share. `PlanningOptions.take` collects them.
planning_options = stack(
    click.option("--model", metavar="ID|FOLDER", help="A hub id or a model's folder."),
    click.option(
        "--gpu",
        "cards",
        multiple=True,
        metavar="CARD",
        help="A card (A100-40GB) or a size (24GiB); several are compared. Default: this "
        "machine's GPUs.",
    ),
    click.option(
        "--gpus",
        multiple=True,
        metavar="N|auto",
        help="GPUs on all nodes; auto finds the fewest. Once, or once for each --gpu.",
    ),
    click.option(
        "--price",
        "prices",
        multiple=True,
        metavar="AMOUNT",
        callback=read_with(lambda texts: tuple(map(parse_price, texts))),
        help="Of one GPU for an hour, to get the cost. Once, or once for each --gpu.",
    ),
    click.option("--nodes", type=click.IntRange(1), help="Default: 8 GPUs to a node."),
    click.option("--cpus", type=click.IntRange(1), help="Cores of one target node."),
    _size_option("--host-memory", "host_memory_mib", help="RAM of one target node."),
    devices_option,
    memory_option,
    margin_option,
    click.option("--data", type=PATH, help="The job's input, to measure real token lengths."),
    framework_option,
    set_option,
    setting_flags(*_SETTING_FLAGS),
    trust_option,
)


def apply_settings(job: Job, assignments: dict[str, str], **flags: Any) -> Job:
    """The job with `--set` and the flags that were given; a clash between them is an error."""
    template = flags.get("template") or ""
    if "\\n" in template and "\n" not in template:
        logger.warning(
            "--template has \\n as two characters. For a line break, quote it as $'...'."
        )
    flagged = {name: value for name, value in flags.items() if value not in (None, False, ())}
    by_flag = job.replace(**flagged)
    by_set = job.replace(**assignments)
    for name in {job.setting_name(key) for key in assignments} & flagged.keys():
        if by_set.given[name] != by_flag.given[name]:
            raise InputError(f"{name} has one value in --set and another in its flag. Keep one.")
    return by_set.replace(**flagged)


def with_margin(hardware: Hardware, margin: str | None) -> Hardware:
    """The hardware with `--margin`: a size, bare MiB, or a share of the capacity."""
    if margin is None:
        return hardware
    if percent := re.fullmatch(r"(\d{1,2}(?:\.\d+)?) ?%", margin.strip()):
        return hardware.replace(margin_mib=round(hardware.capacity_mib * float(percent[1]) / 100))
    return hardware.replace(margin_mib=parse_size_mib(margin, needs_unit=False))


def _gpu_count(text: str) -> int | None:
    """None for `auto`."""
    try:
        return None if text.strip().lower() == "auto" else int(text)
    except ValueError:
        raise InputError(f"--gpus {text!r} is not a whole number or `auto`.") from None


@dataclass(frozen=True)
class PlanningOptions:
    model: str | None
    cards: tuple[str, ...]
    gpu_count: int | None
    fewest: bool
    """Whether `--gpus auto` asks for the fewest that hold the job."""
    card_counts: tuple[int, ...]
    """The GPUs of each card, where each has a `--gpus` of its own."""
    prices: tuple[float, ...]
    nodes: int | None
    cpus: int | None
    host_memory_mib: int | None
    devices: str | None
    memory_mib: int | None
    margin: str | None
    data: Path | None
    framework: str | None
    assignments: dict[str, str]
    flags: dict[str, Any]

    @classmethod
    def take(cls, given: dict[str, Any]) -> "PlanningOptions":
        """The options from click's keywords. `--set` may stand for --model, --gpu and --gpus."""
        flags = {name: given.pop(name) for name in (*_SETTING_FLAGS, "trust_remote_code")}
        assigned = given["assignments"]
        given["model"] = assigned.pop("model", given["model"])
        cards = [assigned.pop("device")] if "device" in assigned else given["cards"]
        given["cards"] = tuple(card for listed in cards for card in listed.split(","))
        counts = given.pop("gpus")
        counts = [assigned.pop("gpu_count")] if "gpu_count" in assigned else counts
        numbers = [_gpu_count(each) for each in counts]
        if len(numbers) != len(given["cards"]) or None in numbers:
            numbers = numbers[-1:]  # As with any option that is repeated, the last holds.
        if len(given["prices"]) not in (0, 1, len(given["cards"])):
            raise InputError("Give --price once, or once for each --gpu.")
        return cls(
            **given,
            gpu_count=numbers[-1] if numbers else None,
            fewest=None in numbers,
            card_counts=tuple(n for n in numbers if n is not None) if len(numbers) > 1 else (),
            flags=flags,
        )

    def price_of(self, hardware: Hardware) -> float | None:
        """Of one of `targets`, on however many GPUs `--gpus auto` found."""
        if len(self.prices) < 2:
            return next(iter(self.prices), None)
        counts = self.card_counts or [hardware.gpu_count] * len(self.cards)
        targets = [(find_card(card), n) for card, n in zip(self.cards, counts, strict=True)]
        return self.prices[targets.index((hardware.card, hardware.gpu_count))]

    def apply_to(self, job: Job) -> Job:
        return apply_settings(job, self.assignments, **self.flags)

    def adjust(self, hardware: Hardware) -> Hardware:
        """The hardware with whatever was given of its nodes, cores, memory and margin."""
        names = ("nodes", "cpus", "host_memory_mib", "memory_mib")
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        return with_margin(hardware.replace(**given), self.margin)

    def targets(self, kind: str) -> list[Hardware]:
        """The hardware of each --gpu; else this machine, whose cores and RAM count only then."""
        if self.cards and self.devices:
            raise InputError("--gpu names a card and --devices this machine's own. Give one.")
        count = (self.nodes or 1) if self.gpu_count is None else self.gpu_count
        targets = list(map(Hardware, self.cards, self.card_counts or repeat(count)))
        return list(map(self.adjust, targets or [self._this_machine(kind)]))

    def _this_machine(self, kind: str) -> Hardware:
        from vramplan.devices import has_gpu, local_hardware

        if self.devices is None and kind not in BUILTIN and not has_gpu():
            raise InputError(
                f"This machine has no GPU to plan {kind} for. Name the target, as in "
                "--gpu A100-80GB --gpus 8, or plan for the CPU with --devices cpu."
            )
        local = local_hardware(self.devices, self.memory_mib)
        count = local.gpu_count * (self.nodes or 1) if self.gpu_count is None else self.gpu_count
        if count <= local.gpu_count and (self.nodes or 1) == 1:
            return local.replace(gpu_count=count, devices=local.devices[:count])
        if local.is_cpu:
            raise InputError(
                f"--gpus {count} needs a card: add --gpu, or use --devices cpu:{count}."
            )
        return local.replace(gpu_count=count, devices=(), occupied_mib=0)
