"""`python -m benchmarks.gpu`: run the steps on one device within a hard budget; print one table."""

import importlib.util
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import click
import msgspec

from benchmarks.harness import Result
from benchmarks.table import Row, failed_row, format_table, overall_score, row_of
from vramplan import devices
from vramplan.core import store
from vramplan.core.errors import InputError
from vramplan.core.hardware import Hardware
from vramplan.core.units import parse_seconds
from vramplan.devices.process import Supervised

CHECKOUT = Path(__file__).resolve().parents[2]
# Each step, with the share of the budget that it may take at most, so that a hang spares the rest.
STEPS = {"models": 0.25, "parity": 0.25, "peaks": 0.4, "recovery": 0.2, "speed": 0.3}
CLOSING_SECONDS = 10
FREEING_SECONDS = 3


@click.command()
@click.option("--device", help="A GPU's number, or cpu. Default: GPU 0, or the CPU without one.")
@click.option("--budget", default="8m", show_default=True, help="Steps are cut short to keep it.")
@click.option(
    "--out",
    type=click.Path(path_type=Path, file_okay=False),
    default="out/gpu",
    show_default=True,
    help="A folder for results.json and measurements.jsonl.",
)
def main(device: str | None, budget: str, out: Path) -> None:
    """Check parity, peaks, recovery and speed on one GPU, or small on the CPU. Needs no network.

    \b
    Example:
      python -m benchmarks.gpu && vramplan learn out/gpu/measurements.jsonl
    """
    try:
        hardware = devices.local_hardware(device or ("0" if devices.has_gpu() else "cpu"))
        budget_seconds = parse_seconds(budget)
    except InputError as error:
        raise click.UsageError(str(error)) from error
    if hardware.gpu_count > 1:
        raise click.UsageError("--device takes one device.")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        rows = run_steps(hardware, Path(folder), budget_seconds)
        stores = sorted(Path(folder).glob(f"homes/*/{store.path().name}"))
        measurements = [each for file in stores for each in store.read_export(file)]
    click.echo(format_table(rows))
    store.export(measurements, out / "measurements.jsonl")
    machine = devices.environment(hardware)
    report = {"version": 1, "machine": machine, "rows": rows, "score": overall_score(rows)}
    (out / "results.json").write_bytes(msgspec.json.format(msgspec.json.encode(report)))
    click.echo(f"Measured on {machine['cards']}. Wrote {out}", err=True)
    sys.exit(any(row.fail for row in rows))


def run_steps(hardware: Hardware, scratch: Path, budget_seconds: float) -> list[Row]:
    deadline = time.monotonic() + budget_seconds - CLOSING_SECONDS
    has_vllm = not hardware.is_cpu and importlib.util.find_spec("vllm") is not None
    rows = []
    for name, share in (STEPS | {"vllm_peer": 1} if has_vllm else STEPS).items():
        seconds = min(share * budget_seconds, deadline - time.monotonic())
        rows += run_step(name, hardware, scratch, seconds) if seconds > 0 else [failed_row(name)]
    rates = {row.bench: row.perf for row in rows}
    if (ours := rates.get("generate, vramplan")) and (theirs := rates.get("generate, vLLM")):
        rows.append(row_of(Result("generate against vLLM", (ours / theirs,), "x tokens/s")))
    return rows


def run_step(name: str, hardware: Hardware, scratch: Path, seconds: float) -> list[Row]:
    click.echo(f"== {name}", err=True)
    # Older vLLM wants its GPU by number, and vLLM is run with its own choice of allocator.
    is_vllm = name == "vllm_peer"
    env = devices.trainer_env(hardware) if is_vllm else devices.worker_env(hardware, [0])
    env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "VLLM_NO_USAGE_STATS": "1"}
    env |= {"VRAMPLAN_HOME": str(scratch / "home"), "TRANSFORMERS_VERBOSITY": "error"}
    device = "cpu" if hardware.is_cpu else "cuda:0"
    command = [sys.executable, "-m", "benchmarks.gpu.step", name, scratch, device]
    results = scratch / f"{name}.results"
    results.touch()
    streams = {"stdin": subprocess.DEVNULL, "stdout": sys.stderr}
    with devices.Monitor(hardware, enforce=False) as monitor:
        with Supervised(command, env=env, cwd=CHECKOUT, **streams) as step:
            monitor.watch(0, step.pid)
            status = step.wait(seconds)
        monitor.wait_until_freed(FREEING_SECONDS)
    if status is None:
        click.echo(f"Stopped after {seconds:.0f} s, to keep the budget.", err=True)
    rows = [
        row_of(replace(result, peak_memory_mib=result.peak_memory_mib or monitor.peak_mib))
        for result in msgspec.json.Decoder(Result).decode_lines(results.read_bytes())
    ]
    return rows if status == 0 else [*rows, failed_row(name)]


if __name__ == "__main__":
    main()
