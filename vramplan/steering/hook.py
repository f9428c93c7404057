"""Steering the first Trainer that a script builds with data to train on."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from . import arguments
from .channel import (
    FOLDER_VARIABLE,
    OWN_LOOP_VARIABLE,
    PACKAGES_VARIABLE,
    TRIAL_VARIABLE,
    Channel,
    halt,
)
from .imports import AfterImport

# By module: a function that writes without Python's `open`, and its name for the path.
_NATIVE_WRITERS = {
    "torch.serialization": ("save", "f"),
    "safetensors.torch": ("save_file", "filename"),
    "pyarrow.parquet.core": ("ParquetWriter.__init__", "where"),
    "pyarrow.feather": ("write_feather", "dest"),
    "transformers.tokenization_utils_base": (
        "PreTrainedTokenizerBase.save_pretrained",
        "save_directory",
    ),
}


def install() -> None:
    """Called as each Python process of the command starts. It imports nothing heavy."""
    channel = Channel(os.environ[FOLDER_VARIABLE])
    hook = _Hook(channel, is_trial=TRIAL_VARIABLE in os.environ)
    actions: dict[str, Callable[[Any], None]] = {"transformers.trainer": hook.steer_trainers}
    if OWN_LOOP_VARIABLE not in os.environ:
        actions["torch.autograd"] = hook.watch_backward
    if hook.is_trial:
        from .originals import Keeper

        keeper = Keeper(channel)
        sys.addaudithook(keeper.audit)
        for name, writer in _NATIVE_WRITERS.items():
            actions[name] = functools.partial(_guard, keeper.guard, *writer)
    sys.meta_path.insert(0, AfterImport(actions))


def _guard(guard: Callable[..., Any], dotted: str, path_name: str, module: Any) -> None:
    *owners, name = dotted.split(".")
    _wrap(functools.reduce(getattr, owners, module), name, guard, path_name)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any], *details: Any) -> None:
    setattr(owner, name, wrapper(getattr(owner, name), *details))


class _Hook:
    def __init__(self, channel: Channel, is_trial: bool) -> None:
        self._channel, self.is_trial = channel, is_trial
        self._packages = os.environ[PACKAGES_VARIABLE].split(",")
        self._presence = channel.check_in()
        self._steered: Any = None
        self._answer: Any = None
        self._trial: Any = None
        self._has_begun = False

    def steer_trainers(self, module: Any) -> None:
        """Only the libraries' constructors are wrapped, since their arguments have known names."""

        def on_subclass(kind: Any, /, **options: Any) -> None:
            super(module.Trainer, kind).__init_subclass__(**options)
            if kind.__module__.partition(".")[0] in self._packages and "__init__" in vars(kind):
                _wrap(kind, "__init__", self._constructor)

        module.Trainer.__init_subclass__ = classmethod(on_subclass)
        _wrap(module.Trainer, "__init__", self._constructor)
        _wrap(module.Trainer, "train", self._train)

    def watch_backward(self, autograd: Any) -> None:
        backward = autograd.backward

        @functools.wraps(backward)
        def watched(*given: Any, **options: Any) -> Any:
            autograd.backward = backward  # Once is enough, and compiled code should not meet this.
            if not self._has_begun:
                self._unsteered("It trains in a loop of its own, not with a transformers Trainer.")
            return backward(*given, **options)

        autograd.backward = watched

    def _constructor(self, construct: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(construct)
        def steered(trainer: Any, *positional: Any, **options: Any) -> None:
            call = inspect.signature(construct).bind(trainer, *positional, **options)
            given = call.arguments
            is_complete = all(given.get(name) is not None for name in ("args", "train_dataset"))
            if self._steered is None and is_complete:
                self._steer(trainer, given, lambda: construct(*call.args, **call.kwargs))
            else:
                construct(trainer, *positional, **options)

        return steered

    def _steer(self, trainer: Any, given: dict[str, Any], construct: Callable[[], None]) -> None:
        from .describe import describe
        from .ranks import from_first_rank

        def ask() -> Any:
            model = given.get("model")
            made = given["model_init"] if model is None else None
            # As the Trainer calls it: with no trial of its own, where it takes one.
            model = made(*[None] * len(inspect.signature(made).parameters)) if made else model
            script = describe(given | {"model": model}, self._packages, type(trainer))
            return self._channel.ask(script)

        self._steered, self._answer = trainer, from_first_rank(ask)
        if self._answer is None:
            self._unsteered("Rank 0 runs on another node than vramplan.")
            return construct()
        arguments.apply(given["args"], self._answer["fields"])
        if not self.is_trial:
            return construct()
        from .trial import TrialSteps

        self._trial = TrialSteps(self._channel, trainer, self._answer["row_tokens"])
        return self._trial.build(construct, given)  # type: ignore[no-any-return]

    def _train(self, train: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(train)
        def steered(trainer: Any, *given: Any, **options: Any) -> Any:
            self._has_begun = True
            if trainer is not self._steered:
                self._unsteered(
                    "It trains with a second Trainer, or with one that was built without "
                    "`args` and `train_dataset`."
                )
            elif self._answer and (
                changed := arguments.differences(trainer.args, self._answer["kept"])
            ):
                self._unsteered(f"It changes them once the Trainer is built: {'; '.join(changed)}.")
            elif self._answer:
                self._channel.send("arrived", True)
            if self.is_trial:
                arguments.apply(trainer.args, self._answer["fields"])
                self._trial.train(lambda: train(trainer))
            return train(trainer, *given, **options)

        return steered

    def _unsteered(self, why: str) -> None:
        self._channel.send("unsteered", why)
        if self.is_trial:
            halt()
