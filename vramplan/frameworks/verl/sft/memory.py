"""The stages of verl's SFT trainers: the actor's update, without any inference engine."""

from vramplan.core import GIB, MIB, Footprint, Hardware, Job, Terms
from vramplan.frameworks.verl import checkpoint, fsdp, megatron
from vramplan.frameworks.verl.memory import CHANNELS_MIB
from vramplan.frameworks.verl.settings import is_megatron
from vramplan.frameworks.verl.sft.actor import as_actor, is_padded
from vramplan.frameworks.verl.tokens import StepLengths, step_lengths
from vramplan.memory.layers import logits_bytes
from vramplan.memory.runtime import CONTEXT_MIB, driver_reserve_mib
from vramplan.memory.weights import BF16, FP32

_HOST_PROCESS_MIB = 4 * GIB / MIB  # an upper guess for each GPU's, with its data loaders


def footprint(job: Job, hardware: Hardware) -> Footprint:
    actor, lengths = as_actor(job), _lengths(job, hardware)
    checkpoint.as_served(actor)  # It refuses integer weights.
    train = megatron.training if is_megatron(job.settings) else fsdp.training
    training = train(actor, hardware, lengths)
    update = training.passes["update"]
    if job.settings.fsdp_sft_trainer:
        update = update | _older_loss(job, lengths.update_tokens)
    stages = {"startup": training.startup, "update": update}
    stages["optimizer_step"] = training.passes["optimizer_step"]
    always = {
        "driver_reserve": driver_reserve_mib(hardware),
        "contexts": CONTEXT_MIB + CHANNELS_MIB,
    }
    ranks = hardware.gpus_per_node
    is_assumed = job.settings.mean_length is None and not is_padded(job)
    assumed = "Assumes every row at its longest. Set mean_length where you know it."
    return Footprint(
        terms={
            stage: {name: mib for name, mib in (always | terms).items() if mib}
            for stage, terms in stages.items()
        },
        host_mib=ranks * _HOST_PROCESS_MIB
        + max(training.loading_host_mib, ranks * training.host_mib),
        notes=[assumed] * is_assumed,
    )


def _lengths(job: Job, hardware: Hardware) -> StepLengths:
    """Rows come shuffled. `as_actor` has the padding to `max_length` in their lengths."""
    lengths = step_lengths(as_actor(job), hardware.gpu_count)
    return lengths._replace(order="data", padded_tokens=0)


def _older_loss(job: Job, tokens: float) -> Terms:
    """torch's cross entropy under autocast: log-probs, their gradient and the logits', in fp32.

    Several padded rows are copied to drop their last position.
    """
    is_copied = is_padded(job) and job.settings.actor_micro_batch > 1
    copies = (BF16, BF16 * is_copied, FP32, FP32, FP32)
    return {"logits": logits_bytes(job.shape, tokens, *copies) / MIB}
