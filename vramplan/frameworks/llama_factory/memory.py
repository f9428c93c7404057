"""Memory of LLaMA-Factory's trainers, by stage. They all make every logit, unless Liger is on."""

from vramplan.core import Footprint, Hardware, Job, Terms
from vramplan.core.footprint import Stages
from vramplan.core.versions import release
from vramplan.frameworks.llama_factory import model, v1
from vramplan.frameworks.trainer import process, recipe
from vramplan.memory.heads import LogitsHead, liger_head
from vramplan.memory.layers import logits_bytes
from vramplan.memory.passes import Head, Trainer, highest
from vramplan.memory.weights import FP32

# One standard deviation. Chosen: about the worst error of its tensors on the CPU.
_ERROR = 0.1
# Until this release, transformers' loss copied the shifted logits.
_SHIFTS_IN_PLACE_SINCE = (4, 49)


def footprint(job: Job, hardware: Hardware) -> Footprint:
    job = v1.as_run(job, hardware)
    trainer, reference = model.policy(job, hardware), model.reference(job, hardware)
    head = _head(job, trainer)
    tensors = _tensor_stages(job, hardware, trainer, reference)
    stages = process.device_stages(job, hardware, trainer, head, tensors)
    for terms in stages.values():
        terms.pop("trl_command", None)  # On the CPU, its command trains in its own process.
    host_bytes = trainer.state.host + (reference.state.host_reference if reference else 0)
    host_bytes += trainer.offloaded_activation_bytes(recipe.training_tokens(job))
    return Footprint(
        stages,
        host_mib=None if hardware.is_cpu else process.host_mib(job, hardware, host_bytes),
        relative_error=_ERROR,
        notes=_notes(job),
        possible=process.possible_mib(job, hardware, trainer, head),
    )


def tensor_stages(job: Job, hardware: Hardware) -> Stages:
    """Bytes of torch's tensors alone, to compare with the real trainers."""
    job = v1.as_run(job, hardware)
    trainer, reference = model.policy(job, hardware), model.reference(job, hardware)
    return _tensor_stages(job, hardware, trainer, reference)


def _tensor_stages(
    job: Job, hardware: Hardware, trainer: Trainer, reference: Trainer | None
) -> Stages:
    settings = job.settings
    tokens, head = recipe.training_tokens(job), _head(job, trainer)
    # Of the policy's logits, those that DPO still holds in the reference's pass.
    kept_bytes = 2 * FP32
    if settings.v1_trainer and job.kind == "dpo":
        tokens //= 2  # `cutoff_len` caps the two of a pair together.
        kept_bytes = trainer.layer.compute_bytes + 3 * FP32
    casts = {"cast_trained": model.cast_bytes(job, hardware, trainer)}
    stages: Stages = {}
    if recipe.needs_reference(job):
        policy = trainer.held() | trainer.saved(tokens) | casts
        stages["reference"] = policy | _reference_pass(job, trainer, reference, tokens, kept_bytes)
    forward = trainer.forward(tokens, head) | casts
    stages["training"] = highest(forward, trainer.backward(tokens, head))
    if settings.v1_trainer and settings.strategy == "fsdp2":
        stages["training"]["reduced_in_fp32"] = trainer.weights.largest_trained_unit * FP32
        if settings.v1_init == "init_on_default":
            stages = {"loading": {"weights": trainer.weights.total_bytes}} | stages
    stages["optimizer_step"] = trainer.optimizer_step()
    if examples := settings.per_device_eval_batch_size:
        tokens = recipe.pass_tokens(job, examples)
        # Liger's loss is for training only.
        passes = [trainer.inference(tokens, _whole_logits(job, trainer)) | casts]
        if recipe.needs_reference(job):
            passes.append(_reference_pass(job, trainer, reference, tokens, FP32))
        stages["evaluation"] = trainer.idle() | highest(*passes)
    second = reference.state.reference if reference else {}
    return {name: terms | second for name, terms in stages.items()}


def _reference_pass(
    job: Job, trainer: Trainer, reference: Trainer | None, tokens: int, kept_bytes: int
) -> Terms:
    """It follows the policy's pass, of whose logits `kept_bytes` each are still held."""
    scorer = reference or trainer
    terms = scorer.inference(tokens, _whole_logits(job, scorer))
    terms["kept_logits"] = logits_bytes(job.shape, tokens, kept_bytes)
    if reference:
        # It is wrapped as the policy is, and never as a single unit.
        terms["gathered_weights"] = min(
            reference.state.reference_gathered, 2 * reference.state.gathered
        )
    return terms


def _head(job: Job, trainer: Trainer) -> Head:
    if job.kind == "sft" and model.uses_liger(job):
        return liger_head(trainer, recipe.training_tokens(job))
    return _whole_logits(job, trainer)


def _whole_logits(job: Job, trainer: Trainer) -> LogitsHead:
    compute_bytes = trainer.layer.compute_bytes
    with_fp32_copy = compute_bytes + (FP32 if compute_bytes < FP32 else 0)
    if job.kind == "rm":
        # The language model makes its logits and its loss, and nothing reads them.
        return LogitsHead(trainer, with_fp32_copy + FP32, backward_bytes=0)
    if job.settings.v1_trainer:
        # Its loss copies the fp32 logits without each row's last, and DPO does so twice.
        return LogitsHead(trainer, with_fp32_copy + (3 if job.kind == "dpo" else 2) * FP32)
    if job.kind == "dpo":
        # The fp32 logits, a copy without each row's last, and its log-softmax.
        return LogitsHead(trainer, 3 * FP32, 3 * FP32)
    is_copied = release(job.settings.transformers_version or "5.0") < _SHIFTS_IN_PLACE_SINCE
    return LogitsHead(trainer, with_fp32_copy + (1 + is_copied) * FP32, 3 * FP32)


def _notes(job: Job) -> list[str]:
    settings = job.settings
    notes = {
        "LLaMA-Factory has no Liger kernels for this model, so it runs without them.": (
            settings.use_liger_kernel and not model.uses_liger(job)
        ),
        "The vision tower is counted as trained, although LLaMA-Factory freezes it by default.": (
            job.shape.tower_parameters and not settings.lora_rank
        ),
        "FSDP finds no layers in a reward model's wrapper, and gathers the model whole.": (
            job.kind == "rm" and settings.strategy.startswith("fsdp")
        ),
    }
    return recipe.model_notes(job) + [note for note, applies in notes.items() if applies]
