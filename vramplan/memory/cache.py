"""What torch's caching allocator keeps on a GPU beyond a trainer's tensors. The fit sizes each."""

from vramplan.core import Terms
from vramplan.memory.passes import Head, Trainer

_OF_A_PASS = ("activations", "cast_weights", "layer_in_use", "output_head", "inference_pass")
_ON_OTHER_STREAMS = ("gathered_weights", "gradients_in_transit")
_USUAL_SLACK = 0.1


def slack(tensors: Terms) -> Terms:
    """Blocks that fit no request, and those of other streams, which no pass can reuse."""
    return {
        "allocator_slack": _USUAL_SLACK * sum(tensors.get(name, 0) for name in _OF_A_PASS),
        "stream_cache": sum(tensors.get(name, 0) for name in _ON_OTHER_STREAMS),
    }


def split(trainer: Trainer, head: Head, tokens: int) -> Terms:
    """Small tensors settle in a freed large block, so the next large one needs a new segment."""
    return {"split_blocks": _largest_block(trainer, head, tokens)}


def outgrown(trainer: Trainer, head: Head, tokens: int) -> Terms:
    """Where lengths vary, each pass that is longer than all before it needs new segments."""
    lasting = _largest_block(trainer, head, 0)
    return {"outgrown_blocks": max(0, _largest_block(trainer, head, tokens) - lasting)}


def left_by(training: Terms) -> Terms:
    """The passes' blocks that the optimizer's tensors do not fit into."""
    kept = sum(training.get(name, 0) for name in _OF_A_PASS)
    return {"kept_cache": kept, "stream_cache": slack(training)["stream_cache"]}


def _largest_block(trainer: Trainer, head: Head, tokens: int) -> float:
    return max(tokens * trainer.layer.largest_block, head.largest_block(tokens))
