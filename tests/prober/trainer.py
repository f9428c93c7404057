"""A small program that takes TRL's flags, holds memory for each pair, and misbehaves on request.

python trainer.py BEHAVIOUR BASE_MIB MIB_PER_PAIR [TRL's flags]. It logs to ./launches.jsonl.
It holds its memory until the test removes ./unsampled, and writes the kernel's figures to ./peaks.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def high_water_mib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024


parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("behaviour")
parser.add_argument("base_mib", type=int)
parser.add_argument("pair_mib", type=int)
parser.add_argument("--per_device_train_batch_size", type=int, default=8)
parser.add_argument("--max_steps", type=int, default=5)
parser.add_argument("--output_dir", default="real-output")
options, _ = parser.parse_known_args()
pairs, pids = options.per_device_train_batch_size, [os.getpid()]

if options.behaviour == "stubborn":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pids += [subprocess.Popen(["sleep", "60"], start_new_session=own).pid for own in (True, False)]
if options.behaviour == "checkpoint":
    signal.signal(signal.SIGTERM, lambda *_: (print("saved a checkpoint"), sys.exit(7)))
with Path("launches.jsonl").open("a") as launches:
    print(json.dumps({"pairs": pairs, "pids": pids, "argv": sys.argv[4:]}), file=launches)

if options.behaviour == "crash":
    sys.exit("\x1b[31mKeyError: [bold]'chosen'\x1b[0m")
if options.behaviour == "oom":
    print("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", end="")
if options.behaviour == "chatty":
    print("Prompt: I get 'CUDA out of memory. Tried to allocate 2.00 GiB'. Why?")
    sys.stdout.writelines([f"{'x' * 49}\n" * 1000] * 2000)  # 100 MB
while options.behaviour == "flood":
    print("x" * 100_000)
if options.behaviour in ("stubborn", "checkpoint", "oom") or Path(f"hang-at-{pairs}").exists():
    time.sleep(60)
if options.behaviour != "idle":
    held = b"x" * ((options.base_mib + options.pair_mib * pairs) * 2**20)
    Path(options.output_dir).mkdir(exist_ok=True)
    for _ in range(options.max_steps):
        print({"loss": 0.69, "num_input_tokens_seen": 10**6})
    Path("unsampled").write_text(str(high_water_mib(os.getpid())))
    deadline = time.monotonic() + 60
    while Path("unsampled").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    Path("peaks").write_text(
        json.dumps([high_water_mib(os.getpid()), high_water_mib(os.getppid())])
    )
