"""Keys that the program's config lacks: a fork's, another release's, or misspelt."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher

from vramplan.frameworks.verl import history
from vramplan.frameworks.verl.compose import Composed
from vramplan.frameworks.verl.overrides import refused

OPEN_GROUPS = re.compile(r"\.(?:engine_kwargs|override_\w*config|mixed_precision)(?:\.|$)")
"""Their keys are handed to another library as they are."""

_IS_FREE = re.compile(rf"{OPEN_GROUPS.pattern}|_kwargs\.")
_ALIKE = 0.87
_MOST_NAMED = 8


def unknown_keys(composed: Composed) -> list[str]:
    """Those that the script or its own config sets, and that no release of verl has."""
    return sorted(
        key
        for key in composed.stated
        - history.every_key()
        - {*composed.spellings.values(), *composed.absorbed}
        if history.is_tracked(key) and key not in composed.start.choices
        if key in composed.written and not key.startswith(composed.start.own_keys)
    )


def findings(
    composed: Composed, memory_keys: Collection[str], is_certain: bool
) -> tuple[list[str], list[str]]:
    """Problems and notes. `is_certain` says that the release is the user's word, not a guess."""
    folder = composed.start.folder
    holder = f"the config in {folder}" if folder else f"verl {composed.release}"
    is_certain = is_certain or folder is not None
    refusals = refused(composed.start, composed.overrides, composed.base)
    problems, of_others = [], []
    lacking = {each.key for each in refusals if not each.prefix}
    scripts_own = {each.key for each in composed.overrides}.difference(composed.base, memory_keys)
    unknown = [key for key in unknown_keys(composed) if key in scripts_own]
    meant = {key: found for key in unknown if (found := _meant(key, memory_keys, key in lacking))}
    for key, found in meant.items():
        problems.append(f"verl has no key {key}, which looks like a misspelling of {found}.")
    for each in dict.fromkeys(refusals):
        is_verls = each.key in history.every_key()
        if each.prefix and (is_certain or each.key in composed.todays):
            problems.append(
                f"Hydra refuses +{each.key}, because {holder} already has that key. Drop the +."
            )
        elif not each.prefix and each.key not in meant and (folder or (is_certain and is_verls)):
            today = next((n for n, old in composed.spellings.items() if old == each.key), None)
            advice = (
                f"It is now {today}." if today in composed.base else "Drop it, or add it with +."
            )
            problems.append(f"Hydra refuses {each.key}, which {holder} lacks. {advice}")
        elif not each.prefix and _of_other_engine(composed, each.key):
            problems.append(
                f"Hydra refuses {each.key}, which is a key of another training engine. Choose "
                "that engine, or drop the key."
            )
        elif is_verls:
            of_others.append(each.prefix + each.key)
    notes = []
    if of_others:
        notes.append(
            f"No one release of verl takes all these keys, and {holder} would refuse "
            f"{_listing(of_others)}. They were read all the same, as of a version in between."
        )
    of_fork = [key for key in unknown if key not in meant and not _IS_FREE.search(key)]
    own = {each.key for each in composed.overrides} & {*unknown_keys(composed)} - scripts_own
    if named := [*of_fork, *sorted(own - {*memory_keys})]:
        warning = " Without a + in front, verl itself refuses such a key."
        notes.append(
            f"Not keys of verl, so taken for a fork's and left out: {_listing(named)}."
            + warning * (folder is None and not lacking.isdisjoint(named))
        )
    return problems, notes


def _of_other_engine(composed: Composed, key: str) -> bool:
    tree = composed.start.tree
    has_it = (key in history.defaults(tree, name) for name in history.releases_of(tree))
    is_engines = re.search(r"(?:^engine|\.megatron|\.fsdp_config)\.", key)
    return bool(is_engines) and key in history.every_key() and not any(has_it)


def _meant(key: str, memory_keys: Collection[str], is_lacking: bool) -> str | None:
    """The memory key that it differs from in one part's spelling, or else only in its group."""
    parts = key.split(".")
    for known in memory_keys:
        theirs = known.split(".")
        differing = [pair for pair in zip(parts, theirs, strict=False) if pair[0] != pair[1]]
        if len(parts) == len(theirs) and len(differing) == 1 and _are_alike(*differing[0]):
            return known
    group = key.rpartition(".")[0]
    if not is_lacking or group not in history.every_key():
        return None
    moved = [k for k in memory_keys if k.startswith(f"{parts[0]}.") and k.endswith(f".{parts[-1]}")]
    return max(moved, key=lambda known: known.startswith(group), default=None)


def _are_alike(typed: str, known: str) -> bool:
    """A name with a word added, such as `val_temperature`, is another name."""
    is_qualified = typed.endswith(f"_{known}") or typed.startswith(f"{known}_")
    is_shuffled = len(known) > 3 and sorted(typed) == sorted(known)
    is_close = SequenceMatcher(None, typed.lower(), known).ratio() >= _ALIKE
    return not is_qualified and (is_close or is_shuffled)


def _listing(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
