"""Generation by vLLM, behind the same calls as our own engine."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from vramplan.core import InputError, Job
from vramplan.core.work import PromptRequest, Request, Result, RowError, length_tokens
from vramplan.engine.adapters import save_renamed
from vramplan.engine.backend import default_dtype
from vramplan.engine.checkpoint_sampling import unapplied
from vramplan.engine.load_errors import explained
from vramplan.engine.loading import auto_class_and_config, checkpoints_skeleton
from vramplan.engine.sampling import streams
from vramplan.engine.stops import Completion, Stops, completions
from vramplan.frameworks.builtin import with_vllm
from vramplan.frameworks.builtin.engines import lora_room
from vramplan.inputs.pretrained import model_name

_ENVIRONMENT = {
    # The scheduler stays in this process, which steps it.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # A forked process could not use the CUDA that this one has started.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_NO_USAGE_STATS": "1",
}
_LACKS_MEMORY = re.compile(
    r"Free memory on device|No available memory|KV cache is needed|Mamba cache blocks|out of memory"
)
_QUEUED_BATCHES = 1.5  # Chosen, so that a sequence waits for each that ends.


class VllmGenerator:
    """Each sample is a request with a seed of its own. vLLM's prefix cache shares the prompt."""

    has_shrunk = False

    def __init__(self, job: Job, tokenizer: Any, on_cpu: bool) -> None:
        self._job = job
        self.model_tokens = self.generated_tokens = 0
        config = auto_class_and_config(job)[1].get_text_config()
        self._engine, self._adapter = _start_with_adapter(job, on_cpu)
        declared = GenerationConfig(**self._engine.model_config.try_get_generation_config())
        self.notes = list(unapplied(job, declared))
        self._stops = Stops((declared, config), config.vocab_size, tokenizer, job.settings.stop)
        self._positions = job.shape.max_positions
        self._ended: dict[int, dict[int, Completion]] = {}
        self._results: list[Result] = []

    @property
    def idle(self) -> bool:
        return not (self._ended or self._results)

    def wants(self) -> int:
        settings = self._job.settings
        running = sum(settings.rollout_n - len(samples) for samples in self._ended.values())
        room = int(_QUEUED_BATCHES * settings.max_num_seqs) + 1 - running
        return max(0, -(-room // settings.rollout_n))

    def submit(self, request: Request) -> None:
        assert isinstance(request, PromptRequest)
        settings, prompt_tokens = self._job.settings, len(request.token_ids)
        limit = request.max_tokens or settings.max_response_length
        limit = min(limit, self._positions - prompt_tokens) if self._positions else limit
        if prompt_tokens + limit > with_vllm.request_tokens(self._job):
            way_out = f"--set longest_prompt_length={prompt_tokens + limit}"
            cause = f"the row is longer than any that vLLM was started for; add {way_out}"
            self._results.append(RowError(request.row, cause))
            return
        self._ended[request.row] = {}
        samples = np.arange(settings.rollout_n)
        for sample, key in enumerate(streams(settings.seed, samples * 0 + request.row, samples)):
            self._add(f"{request.row} {sample}", request.token_ids, limit, seed=int(key) >> 1)

    def step(self) -> list[Result]:
        for output in self._engine.step() if self._ended else ():
            if output.finished:
                self._record(output)
        results, self._results = self._results, []
        return results

    def stress(self, requests: Sequence[Request]) -> None:
        """A full batch of the longest prompt. The pool was taken whole at the start."""
        longest = max(requests, key=length_tokens)
        assert isinstance(longest, PromptRequest)
        prompt = longest.token_ids[: with_vllm.request_tokens(self._job) - 2]
        for number in range(self._job.settings.max_num_seqs):
            self._add(f"stress {number}", prompt, limit=2, seed=number)
        while self._engine.has_unfinished_requests():
            self._engine.step()

    def _add(self, name: str, prompt: list[int], limit: int, seed: int) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        settings = self._job.settings
        schema = settings.json_schema
        try:
            sampling = SamplingParams(
                temperature=settings.temperature,
                top_p=settings.top_p,
                top_k=settings.top_k or 0,
                min_p=settings.min_p or 0,
                repetition_penalty=settings.repetition_penalty or 1,
                seed=seed,
                max_tokens=limit,
                stop=list(filter(None, settings.stop)),
                stop_token_ids=self._stops.end_ids.tolist(),
                logprobs=0 if settings.logprobs else None,
                structured_outputs=schema and StructuredOutputsParams(json=json.loads(schema)),
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            tokens = {"type": "token", "prompt_token_ids": prompt}
            self._engine.add_request(name, tokens, sampling, lora_request=self._adapter)
        except _refusals() as error:
            raise InputError(f"vLLM refuses the sampling or the schema: {error}") from error

    def _record(self, output: Any) -> None:
        row, sample = map(int, output.request_id.split())
        ids, ranked = list(output.outputs[0].token_ids), output.outputs[0].logprobs or ()
        logps = [each[token].logprob for token, each in zip(ids, ranked, strict=False)]
        computed_tokens = len(output.prompt_token_ids) - (output.num_cached_tokens or 0)
        self.model_tokens += computed_tokens + len(ids) - 1
        self.generated_tokens += len(ids)
        completion = self._stops.completion(np.array(ids), logps)
        assert completion is not None
        self._ended[row][sample] = completion
        if len(self._ended[row]) == self._job.settings.rollout_n:
            samples = [each for _, each in sorted(self._ended.pop(row).items())]
            self._results.append(completions(row, samples, with_logps=bool(ranked)))


def _refusals() -> tuple[type[Exception], ...]:
    """Newer releases have a class of their own for a bad request."""
    from vllm import exceptions

    return ValueError, getattr(exceptions, "VLLMClientError", ValueError)


def _start_with_adapter(job: Job, on_cpu: bool) -> tuple[Any, Any]:
    """The engine, and the request for its adapter, which it has read by then and keeps."""
    if not (adapter := job.settings.adapter):
        return _start(job, on_cpu), None
    with TemporaryDirectory(prefix="vramplan-adapter-") as folder:
        save_renamed(adapter, checkpoints_skeleton(job), Path(folder))
        engine = _start(job, on_cpu)
        from vllm.lora.request import LoRARequest

        request = LoRARequest(Path(adapter).name, 1, folder)
        with explained(f"the adapter {adapter} into vLLM"):
            engine.add_lora(request)
    return engine, request


def _start(job: Job, on_cpu: bool) -> Any:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        from vllm import EngineArgs, LLMEngine
    except ImportError as error:
        way_out = "Install it with `pip install vllm`, or start with --engine builtin --overwrite"
        raise InputError(f"vLLM cannot be imported ({error}). {way_out}.") from error
    try:
        return LLMEngine.from_engine_args(EngineArgs(**_arguments(job, on_cpu)))
    except (ValueError, RuntimeError, NotImplementedError) as error:
        cause = " ".join(str(error).split())[:400]
        if _LACKS_MEMORY.search(cause):
            raise MemoryError(cause) from error
        raise InputError(f"vLLM did not start: {cause} Try --engine builtin.") from error


def _arguments(job: Job, on_cpu: bool) -> dict[str, Any]:
    settings, server = job.settings, with_vllm.as_server(job).settings
    dtype = default_dtype(torch.device("cpu" if on_cpu else "cuda:0"))
    arguments = {
        "model": model_name(job.model),
        "dtype": str(dtype).removeprefix("torch.") if settings.dtype == "auto" else settings.dtype,
        "trust_remote_code": settings.trust_remote_code,
        "tensor_parallel_size": server.rollout_tp_size,
        "gpu_memory_utilization": server.vllm_gpu_memory_utilization,
        "max_model_len": server.max_model_len,
        "max_num_seqs": server.max_num_seqs,
        "max_num_batched_tokens": max(server.max_num_batched_tokens, server.max_num_seqs),
        "enforce_eager": server.enforce_eager,
        "disable_log_stats": True,
    }
    if on_cpu:
        arguments["kv_cache_memory_bytes"] = with_vllm.cpu_pool_bytes(job)
    if settings.adapter:
        arguments |= {"enable_lora": True, "max_lora_rank": lora_room(settings.adapter)}
    return arguments
