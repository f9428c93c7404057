"""The `vramplan` command. It imports only the subcommand that is asked for."""

import io
import json
import logging
import os
import sys
from importlib import import_module
from typing import Any

import click

from vramplan.core import InputError, VramplanError, guard
from vramplan.version import __version__

# Each is a module of this package with a click command named `command`.
COMMANDS = (
    "suggest",
    "check",
    "probe",
    "run",
    "report",
    "explain",
    "predict",
    "pairs",
    "train-dpo",
    "compare",
    "learn",
    "devices",
    "settings",
)
INTERRUPTED_STATUS = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"vramplan.cli.{cmd_name.replace('-', '_')}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        """Turn every failure that a user can cause into one message and an exit status."""
        own_arguments = ctx.args[: ctx.args.index("--")] if "--" in ctx.args else ctx.args
        as_json = "--json" in own_arguments
        try:
            with guard.one_command():
                return super().invoke(ctx)
        except VramplanError as error:
            message, status = str(error), error.exit_status
        except click.UsageError as error:
            if not as_json:
                raise
            message, status = error.format_message(), error.exit_code
        except BrokenPipeError:
            raise
        except OSError as error:
            message, status = str(error), InputError.exit_status
        except ModuleNotFoundError as error:
            message = f"This needs {error.name}, which is not installed. Install all of vramplan."
            status = InputError.exit_status
        except KeyboardInterrupt:
            message, status = "Interrupted.", INTERRUPTED_STATUS
        click.echo(f"Error: {message}", err=True)
        if as_json:
            click.echo(json.dumps({"error": message}))
        raise click.exceptions.Exit(status)


class _StderrHandler(logging.Handler):
    """A handler that looks stderr up for each message, so that a progress bar can take it over."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="vramplan")
def main() -> None:
    """Plan GPU memory for LLM post-training: suggest, probe, run.

    \b
    Example:
      vramplan suggest grpo --model Qwen/Qwen2.5-7B-Instruct --gpu A100-40GB --gpus 4 --lora-rank 64

    Exit status: 0 done or fits; 1 does not fit, nothing confirmed or some rows failed; 2 bad input;
    3 cannot judge.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    logger = logging.getLogger("vramplan")
    logger.setLevel(logging.INFO)
    logger.handlers = [_StderrHandler()]
