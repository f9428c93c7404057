from vramplan.core.footprint import Footprint
from vramplan.core.units import MIB
from vramplan.memory.layers import plain_layer
from vramplan.memory.weights import BF16


def footprint(job, hardware):
    tokens = job.settings.actor_micro_batch * job.settings.max_length
    saved_bytes = tokens * job.shape.layers * plain_layer(job.shape, BF16).saved
    weights_mib = job.shape.parameters * BF16 / MIB
    return Footprint({"update": {"weights": weights_mib, "activations": saved_bytes / MIB}})
