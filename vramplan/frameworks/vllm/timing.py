"""The time of a request on a server whose queue is never empty: its capacity, not its latency."""

from vramplan.core import Hardware, Job
from vramplan.core.step import AssumedLength, Step
from vramplan.frameworks.vllm.settings import server_defaults
from vramplan.memory.timing import decoding

_USUAL_TOKENS = 1024
_NOTE = "The speed is that under a full queue, with no prefix in common. It is not a latency."


def step(job: Job, hardware: Hardware) -> Step:
    settings = job.settings
    cap_tokens = (settings.max_model_len or job.shape.max_positions or 2 * _USUAL_TOKENS) / 2
    usual = AssumedLength(min(_USUAL_TOKENS, cap_tokens), cap_tokens)
    given = {
        name: getattr(settings, name) for name in ("mean_prompt_length", "mean_response_length")
    }
    prompt, response = (tokens or usual.tokens for tokens in given.values())
    if not job.given.keys() >= {"max_num_seqs", "max_num_batched_tokens"}:
        job = job.unless_given(server_defaults(job, hardware))
    engine = decoding.serving_engine(job, hardware)
    engines = max(1, hardware.gpu_count // engine.tensor)
    requests = decoding.Requests(1 / engines, 1 / engines, prompt, response, longest_tokens=0)
    return Step(
        decoding.generation("serving", engine, requests),
        tokens=response,
        assumed={name: usual for name, tokens in given.items() if tokens is None},
        workers=engines,
        notes=[_NOTE],
    )
