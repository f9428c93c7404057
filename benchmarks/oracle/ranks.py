"""A sharded job's real training steps, on CPU ranks that talk through gloo on the loopback."""

import gc
import io
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from importlib import import_module
from itertools import dropwhile
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from benchmarks.trainers import live_bytes, peak_bytes, recorded, trainer_arguments, trainer_class
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job

_TIMEOUT_SECONDS = 600
_TRAINING_BEGINS = "training begins"
# Ranks are forked from a process that has imported these once, where they are installed.
_PRELOADED = [
    __name__,
    "trl.trainer.sft_trainer",
    "trl.trainer.dpo_trainer",
    "transformers.models.llama.modeling_llama",
    "torch.distributed.fsdp",
    "torch._inductor.config",
    "deepspeed",
    "bitsandbytes",
]
_COLLECTIVES = (
    "_allgather_base",
    "all_gather_single",
    "_reduce_scatter_base",
    "reduce_scatter_single",
    "allgather",
    "allreduce",
    "broadcast",
    "reduce",
    "reduce_scatter",
)


def measured_peak_bytes(job: Job, hardware: Hardware, flags: Sequence[str]) -> int:
    """The highest peak of any rank's tensors, from the first training step on."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    ranks = [
        context.Process(target=_run_rank, args=(rank, job, hardware, flags))
        for rank in range(hardware.gpu_count)
    ]
    for each in ranks:
        each.start()
    try:
        running = {each.sentinel: each for each in ranks}
        while running:
            ended = wait(list(running), _TIMEOUT_SECONDS)
            for each in map(running.pop, ended):
                each.join()
            if not ended or any(each.exitcode for each in ranks):
                raise RuntimeError(f"A rank failed or hung under {' '.join(flags)}")
    finally:
        for each in ranks:
            each.kill()
            each.join()
    return max(int(_result_file(job, rank).read_text()) for rank in range(len(ranks)))


def _result_file(job: Job, rank: int) -> Path:
    return Path(job.model, f"peak-{rank}")


def _run_rank(rank: int, job: Job, hardware: Hardware, flags: Sequence[str]) -> None:
    import torch
    import transformers

    gc.freeze()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if hardware.gpu_count > 1:
        _join_group(rank, hardware.gpu_count, Path(job.model, "store"))
        _let_accelerate_shard_on_the_cpu()
    if job.settings.strategy.startswith("zero"):
        _keep_deepspeed_to_gloo()
    held_bytes = []

    class Marker(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            held_bytes.append(live_bytes())
            with torch.profiler.record_function(_TRAINING_BEGINS):
                pass
            torch.autograd._enable_record_function(False)  # Only allocations matter from here.

    # The profiler sees only those blocks freed whose allocation it saw, so it sees the loading.
    def train() -> None:
        arguments = trainer_arguments(job, hardware, flags)
        trainer_class(job)(**arguments, callbacks=[Marker()]).train()

    with redirect_stdout(io.StringIO()):
        _, events = recorded(train)
    steps = dropwhile(lambda event: event.name() != _TRAINING_BEGINS, events)
    _result_file(job, rank).write_text(str(peak_bytes(held_bytes[0], steps)))
    if hardware.gpu_count > 1:
        torch.distributed.barrier()


def _join_group(rank: int, ranks: int, store: Path) -> None:
    import torch

    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(ranks),
        LOCAL_WORLD_SIZE=str(ranks),
        MASTER_ADDR="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        DS_ACCELERATOR="cpu",
    )
    torch.distributed.init_process_group("gloo", store.as_uri(), rank=rank, world_size=ranks)
    group = torch.distributed.ProcessGroup
    for name in filter(lambda name: hasattr(group, name), _COLLECTIVES):
        setattr(group, name, _unrecorded(getattr(group, name)))


def _unrecorded(collective: Callable[..., Any]) -> Callable[..., Any]:
    """The collective, run on copies in a thread that the profiler does not follow.

    gloo stages its operands in temporary tensors, where NCCL works in place.
    """
    import torch
    from torch.utils._pytree import tree_leaves, tree_map_only

    def on_copies(group: Any, *operands: Any) -> Any:
        copies = tree_map_only(torch.Tensor, lambda tensor: tensor.data.clone(), operands)
        work = collective(group, *copies)
        work.wait()
        for operand, copy in zip(tree_leaves(operands), tree_leaves(copies), strict=True):
            if isinstance(operand, torch.Tensor):
                operand.data.copy_(copy)
        return work

    def call(*arguments: Any) -> Any:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(on_copies, *arguments).result()

    return call


def _let_accelerate_shard_on_the_cpu() -> None:
    """accelerate shards only over accelerators, so it is told that the CPU ranks are GPUs."""
    import accelerate
    import transformers

    kind = accelerate.DistributedType.MULTI_GPU
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", kind)
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True


def _keep_deepspeed_to_gloo() -> None:
    """On a CPU it would compile collectives of its own, which takes minutes."""
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None
