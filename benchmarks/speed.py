"""Both engines against vLLM, plain `generate` and TRL, on this machine's CPU.

Ours is the whole command with `--no-probe`: start-up, loading, tokenising and writing included.
A peer is timed on its work alone: vLLM on the same rows, the others on a batch or an even sample.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pyarrow.parquet as parquet
from transformers import AutoTokenizer

from benchmarks import speed_peers as peers
from benchmarks.harness import MissingInputError, Options, Result
from vramplan import Job, Predictor
from vramplan.devices import local_hardware
from vramplan.devices.process import Supervised
from vramplan.inputs import measure_lengths

# The quick version divides rows and new tokens by this.
QUICK_DIVISOR = 8
TRL_SAMPLE_STRIDE = 4
TRL_BATCHES = (1, 2, 8)
LOGP_TOLERANCE = 0.01


@dataclass(frozen=True)
class Figure:
    bench: str
    value: float
    unit: str
    target: float | None = None
    higher_is_better: bool = True
    peak_mib: float | None = None


@dataclass(frozen=True)
class Run:
    seconds: float
    report: dict
    out: Path
    dtype: str

    def per_second(self, field: str) -> float:
        return self.report[field] / self.seconds


def measure(options: Options) -> Iterator[Result]:
    if options.workloads is None:
        raise MissingInputError("the speed benchmarks need --workloads")
    bench = Bench(options)
    generation = bench.shared_context, bench.no_context, bench.busy_neighbour
    for part in (*generation, bench.precompute, bench.ten_times_the_rows):
        for same in zip(*(list(part()) for _ in range(options.repeats)), strict=True):
            first, samples = same[0], tuple(figure.value for figure in same)
            print(f"{first.bench}: {first.value:.3g} {first.unit}", file=sys.stderr)
            yield Result(
                first.bench,
                samples,
                first.unit,
                first.target,
                first.higher_is_better,
                first.peak_mib,
            )


class Bench:
    def __init__(self, options: Options) -> None:
        self.model, self.scratch = options.model, options.scratch
        self.divisor = QUICK_DIVISOR if options.quick else 1
        self.new_tokens = 120 // self.divisor
        self.context = options.workloads / "context.txt"
        self.questions = _lines(options.workloads / "questions.txt")
        self.pairs = _lines(options.workloads / "pairs.jsonl")
        own_python = Path(sys.executable) if find_spec("vllm") else None
        self.vllm_python = options.vllm_python or own_python
        self.shape = Job("generate", self.model).shape

    def shared_context(self) -> Iterator[Figure]:
        yield from self._against_vllm("generate-context", "float32")
        if peers.has_bfloat16():
            yield from self._against_vllm("generate-context-bf16", "bfloat16")
        else:
            print("Left out: bf16, since this CPU has no instructions for it.", file=sys.stderr)

    def no_context(self) -> Iterator[Figure]:
        run = self._generate(32 // self.divisor, self.new_tokens)
        yield from self._generation_figures("generate", run)
        plain = max(self._plain(batch // self.divisor) for batch in (8, 16, 32))
        yield Figure("generate-plain", plain, "tokens/s")
        yield Figure("generate-vs-plain", run.per_second("generated_tokens") / plain, "x", 1.3)

    def busy_neighbour(self) -> Iterator[Figure]:
        size = 16 // self.divisor, self.new_tokens // 2
        alone = self._generate(*size)
        with Supervised([sys.executable, "-c", "while True: pass"]):
            beside = self._generate(*size)
        yield Figure("generate-beside-busy", beside.seconds / alone.seconds, "x time", 2.5, False)

    def precompute(self) -> Iterator[Figure]:
        lines = self.pairs[: 96 // self.divisor]
        run = self._ours("precompute", self._input("pairs.jsonl", lines))
        pairs = [json.loads(line) for line in lines]
        ours = parquet.read_table(run.out / "train.parquet")["ref_chosen_logps"].to_pylist()
        lengths = self._pair_lengths(pairs)
        # TRL's time grows with a pair's longer side, to which it pads the other.
        padded = [prompt + max(answers) for prompt, *answers in lengths]
        scale = sum(padded) / sum(padded[::TRL_SAMPLE_STRIDE])
        ratios = {}
        for batch in TRL_BATCHES:
            sample = pairs[::TRL_SAMPLE_STRIDE]
            seconds, theirs = peers.trl_precompute(self.model, sample, batch, self._folder())
            gap = max(abs(a - b) for a, b in zip(theirs, ours[::TRL_SAMPLE_STRIDE], strict=True))
            if gap > LOGP_TOLERANCE:
                raise ValueError(f"our log-probs differ from TRL's by {gap}")
            ratios[batch] = scale * seconds / run.seconds
            yield Figure(f"precompute-trl-batch-{batch}", scale * seconds / len(pairs), "s/pair")
        yield Figure(
            "precompute", run.seconds / len(pairs), "s/pair", peak_mib=run.report["peak_mib"]
        )
        yield Figure("precompute-vs-trl-batch-8", ratios[8], "x", 5)
        yield Figure("precompute-vs-trl-best", min(ratios.values()), "x", 2)
        yield self._matmul_share("precompute", run, sum(sum(each[1:]) for each in lengths))

    def ten_times_the_rows(self) -> Iterator[Figure]:
        # Enough that generation's peak is its cache's, and not that of loading the model.
        rows = 16 // self.divisor
        new_tokens = self.new_tokens // 3
        small_input = self._input("questions.txt", self.questions[:rows])
        job = Job("generate", self.model, n=peers.SAMPLES, max_new_tokens=new_tokens)
        cap = _cap_filled_by(job.replace(max_num_seqs=rows * peers.SAMPLES), small_input)
        runs = [self._generate(count, new_tokens, "--memory", cap) for count in (rows, 10 * rows)]
        yield from _scaling_figures("generate", *runs, "generated_tokens")

        rows = 8 // self.divisor
        inputs = [self._input("pairs.jsonl", self.pairs[:count]) for count in (rows, 10 * rows)]
        cap = _cap_filled_by(Job("precompute", self.model, max_num_batched_tokens=1024), inputs[0])
        runs = [self._ours("precompute", each, "--memory", cap) for each in inputs]
        yield from _scaling_figures("precompute", *runs, "model_tokens")

    def _against_vllm(self, name: str, dtype: str) -> Iterator[Figure]:
        rows = 32 // self.divisor
        work = rows, self.new_tokens, "--system-file", self.context
        run = self._generate(*work, dtype=dtype)
        yield from self._generation_figures(name, run)
        if self.vllm_python is None:
            print("Left out: vLLM, which is not installed; give --vllm-python.", file=sys.stderr)
            return
        chats = peers.chats_of(self.questions[:rows], self.context.read_text(encoding="utf-8"))
        vllm = peers.vllm_tokens_per_second(
            self.vllm_python.absolute(), self.model, dtype, chats, self.new_tokens, self._folder()
        )
        yield Figure(f"{name}-vllm", vllm, "tokens/s")
        yield Figure(f"{name}-vs-vllm", run.per_second("generated_tokens") / vllm, "x", 1.5)
        split = self._generate(*work, "--devices", "cpu:2", dtype=dtype)
        yield Figure(f"{name}-2-workers-vs-vllm", split.per_second("generated_tokens") / vllm, "x")

    def _generation_figures(self, name: str, run: Run) -> Iterator[Figure]:
        ours = run.per_second("generated_tokens")
        yield Figure(name, ours, "tokens/s", peak_mib=run.report["peak_mib"])
        yield self._matmul_share(name, run, run.report["generated_tokens"])

    def _matmul_share(self, name: str, run: Run, head_tokens: int) -> Figure:
        """Only products with weights count as work; attention and start-up count as time."""
        shape = self.shape
        layers = run.report["model_tokens"] * (shape.active_parameters - shape.embedding_parameters)
        head = head_tokens * shape.vocab_size * shape.hidden_size
        share = 2 * (layers + head) / run.seconds / peers.matmul_flops_per_second(run.dtype)
        return Figure(f"{name}-matmul-share", 100 * share, "%")

    def _plain(self, questions: int) -> float:
        chats = peers.chats_of(self.questions[:questions], None)
        rate = peers.plain_tokens_per_second(self.model, chats, self.new_tokens)
        print(
            f"Plain generate, {questions} questions a batch: {rate:.1f} tokens/s", file=sys.stderr
        )
        return rate

    def _pair_lengths(self, pairs: list[dict]) -> list[tuple[int, int, int]]:
        """Tokens of the prompt, and of each answer."""
        tokenizer = AutoTokenizer.from_pretrained(self.model)

        def count(messages: list[dict], **options: bool) -> int:
            return len(tokenizer.apply_chat_template(messages, return_dict=False, **options))

        prompts = [count(pair["prompt"], add_generation_prompt=True) for pair in pairs]
        return [
            (
                prompt,
                *(count(pair["prompt"] + pair[key]) - prompt for key in ("chosen", "rejected")),
            )
            for prompt, pair in zip(prompts, pairs, strict=True)
        ]

    def _generate(
        self, rows: int, new_tokens: int, *arguments: object, dtype: str = "float32"
    ) -> Run:
        data = self._input("questions.txt", self.questions[:rows])
        sampling = "--n", peers.SAMPLES, "--top-p", peers.TOP_P, "--max-new-tokens", new_tokens
        return self._ours("generate", data, *sampling, *arguments, dtype=dtype)

    def _ours(self, kind: str, data: Path, *arguments: object, dtype: str = "float32") -> Run:
        out = self._folder() / ("out.jsonl" if kind == "generate" else "out")
        command = [sys.executable, "-m", "vramplan", "run", kind, data, "--model", self.model]
        command += ["--out", out, "--devices", "cpu", "--dtype", dtype, "--no-probe", "--json"]
        start = time.perf_counter()
        printed = subprocess.check_output([str(each) for each in (*command, *arguments)])
        return Run(time.perf_counter() - start, json.loads(printed), out, dtype)

    def _input(self, name: str, lines: Sequence[str]) -> Path:
        path = self._folder() / name
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return path

    def _folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))


def _lines(path: Path) -> list[str]:
    return [line for line in path.read_text(encoding="utf-8").split("\n") if line.strip()]


def _cap_filled_by(job: Job, data: Path) -> str:
    """The smallest cap, in steps of 10 MiB, under which this batch is approved."""
    job = job.replace(**measure_lengths(job, data))
    predictor, hardware = Predictor.load(), local_hardware("cpu")
    cap_mib = int(predictor.predict(job, hardware).peak_mib)
    while not predictor.predict(job, hardware.replace(memory_mib=cap_mib)).approved:
        cap_mib += 10
        if cap_mib > hardware.card.total_mib:
            raise ValueError(f"{job} does not fit on this machine")
    return f"{cap_mib}MiB"


def _scaling_figures(name: str, small: Run, large: Run, work: str) -> Iterator[Figure]:
    rate = large.per_second(work) / small.per_second(work)
    peak_mib = large.report["peak_mib"]
    yield Figure(f"{name}-10x-rate", rate, "x", 1)
    yield Figure(f"{name}-10x-peak", peak_mib / small.report["peak_mib"], "x", 1.1, False, peak_mib)
