"""Which release of each package a job is judged for, and where that came from."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec

from vramplan.core.settings import declare

if TYPE_CHECKING:
    from vramplan.core.job import Job


class Releases(NamedTuple):
    """What is known of one package under one framework."""

    known: str
    """Assumed where nothing says another."""
    oldest: str
    newest: str
    """With `oldest`, the minor releases that the memory model follows."""


class VersionUsed(msgspec.Struct, frozen=True):
    version: str
    source: Literal["user", "file", "installed", "known"]


@cache
def package_of(setting: str) -> str:
    """`nemo-rl` for `nemo_rl_version`."""
    return setting.removesuffix("_version").replace("_", "-")


@cache
def installed(package: str) -> str | None:
    """Its version, read without importing it."""
    from importlib import metadata

    try:
        return declare.version(metadata.version(package))
    except (metadata.PackageNotFoundError, ValueError):
        return None


@cache
def release(version: str) -> tuple[int, ...]:
    """The three numbers, to compare. Of `0.10.0.dev0` they are those of `0.10.0`."""
    return tuple(map(int, f"{version}.0".split(".")[:3]))


def releases(job: Job) -> dict[str, Releases]:
    """The version settings of this kind of job."""
    return {name: known for name, known in job.tool.releases.items() if job.applies(name)}


def version_of(job: Job, setting: str) -> str:
    return _used(job, setting).version


def versions(job: Job) -> dict[str, VersionUsed]:
    """By package."""
    return {package_of(setting): _used(job, setting) for setting in releases(job)}


def version_notes(job: Job) -> list[str]:
    """A warning for each release that the memory model does not follow."""
    return [
        f"{package_of(setting)} {version} is outside the modelled releases ({known.oldest} to "
        f"{known.newest}), so its keys and its memory may differ."
        for setting, known in releases(job).items()
        for version in [version_of(job, setting)]
        if not release(known.oldest)[:2] <= release(version)[:2] <= release(known.newest)[:2]
    ]


def _used(job: Job, setting: str) -> VersionUsed:
    if given := job.given.get(setting):
        return VersionUsed(given, "user")
    if found := installed(package_of(setting)):
        return VersionUsed(found, "installed")
    return VersionUsed(job.tool.releases[setting].known, "known")
