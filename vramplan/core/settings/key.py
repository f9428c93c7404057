"""One row of a framework's table of keys."""

from collections.abc import Mapping
from typing import Any, Literal

from vramplan.core.settings.declare import Value


class Key:
    """How a framework's launch carries one setting.

    names:      the first is written; all are read, and taken by `--set`.
    default:    the framework's own, in its spelling, which holds where a file is silent.
    written:    `by_code` leaves writing and reading to the framework, as having no name does.
    values:     where only some values can be carried, each of them in the framework's spelling.
    followers:  other keys that are written for this setting.
    since:      the framework's first version that has the key.
    fills_in:   whether a plan's value goes into a user's command that is silent, pinned or not.
    """

    def __init__(
        self,
        *names: str,
        default: Any = None,
        written: Literal["always", "if_given", "by_code"] = "if_given",
        values: Mapping[Value, Any] | None = None,
        followers: tuple[str, ...] = (),
        since: str | None = None,
        fills_in: bool = False,
    ) -> None:
        self.names = names
        self.default = default
        self.written = written if names else "by_code"
        self.values = values or {}
        self.followers = followers
        self.since = since
        self.fills_in = fills_in
