"""What the trainer holds while it hands the actor's weights to vLLM.

It first gathers them into a state dict, and then sends that through a bucket.
"""

from vramplan.core import MIB, Settings, Terms
from vramplan.frameworks.verl.behaviour import Behaviour
from vramplan.frameworks.verl.model import ShardedModel


def transfer(actor: ShardedModel, settings: Settings, does: Behaviour, gpu_count: int) -> Terms:
    """The larger of the two parts, as terms that add to or replace those of the idle trainer."""
    resident_mib = 0 if settings.parameter_offload else actor.shard_mib
    gathering = {"weights": resident_mib, **_gathering(actor, settings, does, gpu_count)}
    sending = {"weights": resident_mib}
    sending["weights_bucket"] = settings.update_weights_bucket_mib if does.has_bucket else 0
    if adapter := actor.layer.adapter:
        # vLLM clones the adapter out of the bucket, and converts the clone.
        sending["adapter_copies"] = 2 * adapter.parameters * actor.element_bytes / MIB
    else:
        sending["exported_weights"] = gathering["exported_weights"]
    return max(gathering, sending, key=lambda terms: sum(terms.values()))


def _gathering(actor: ShardedModel, settings: Settings, does: Behaviour, gpu_count: int) -> Terms:
    """FSDP1 loads its shard even when that is offloaded, and its state dict is a copy."""
    loaded = {"weights": actor.shard_mib}
    if settings.strategy == "fsdp2":
        return loaded if actor.is_lora else {"exported_weights": actor.largest_unit_mib}
    if actor.is_lora and settings.layered_summon and does.summons_by_layer:
        layer_mib = actor.shape.largest_layer_parameters * actor.element_bytes / MIB
        return {**loaded, "exported_weights": 2 * layer_mib}
    if gpu_count == 1:  # Nothing is gathered, and the state dict is a plain clone.
        return {**loaded, "exported_weights": actor.shard_mib}
    cache = actor.overhead
    summons_whole = actor.is_lora and not settings.layered_summon
    export_bytes, first_bytes = cache.export_bytes, cache.first_export_bytes
    if settings.parameter_offload:
        export_bytes = first_bytes = cache.reloaded_export_bytes
    # The first sync comes before there is an optimizer's state.
    moments_mib = 0 if settings.optimizer_offload else actor.moments_mib
    return {
        **loaded,
        "summoned_model": actor.whole_mib if summons_whole else 0,
        "exported_weights": max(0, export_bytes / MIB + actor.unreplayed_mib),
        "first_sync_buffers": max(0, (first_bytes - export_bytes) / MIB - moments_mib),
    }
