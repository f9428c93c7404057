"""The size of stored weights, plain or quantised."""

from vramplan.core import MIB, Job, ModelShape

BF16 = 2
FP32 = 4

_QUANTISED_BYTES = {
    "fp8": 1,
    "int8": 1,
    # AWQ and GPTQ: four bits, and for each group of 128 a 16-bit scale and a zero point.
    "int4": 0.5 + 2 * BF16 / 128,
    # Four bits, and a one-byte scale for each block of 32.
    "mxfp4": 0.5 + 1 / 32,
    # bitsandbytes: four bits, and an fp32 scale for each block of 64.
    "nf4": 0.5 + FP32 / 64,
}
# With double quantisation that scale is one byte, and each 256 of them share an fp32 one.
_NESTED_NF4_BYTES = 0.5 + (1 + FP32 / 256) / 64


def element_bytes(quantization: str, plain_bytes: int, double_quant: bool = False) -> float:
    """Of one weight of a layer's projections, with its share of the scales."""
    if double_quant and quantization == "nf4":
        return _NESTED_NF4_BYTES
    return _QUANTISED_BYTES.get(quantization, plain_bytes)


def in_layers(shape: ModelShape) -> int:
    """The parameters outside the embedding and the output head."""
    return shape.parameters - shape.embedding_parameters


def quantised(shape: ModelShape, quantization: str) -> int:
    """The parameters that are stored in that format. Embeddings and towers never are."""
    if quantization == "none":
        return 0
    return in_layers(shape) - shape.tower_parameters - shape.unquantised_parameters


def stored_bytes(shape: ModelShape, quantization: str, plain_bytes: int) -> float:
    """Of the whole model, with its experts quantised as its projections are."""
    count = quantised(shape, quantization)
    stated_bytes = shape.quantised_bytes if quantization == shape.quantization else None
    each_bytes = stated_bytes or element_bytes(quantization, plain_bytes)
    return count * each_bytes + (shape.parameters - count) * plain_bytes


def in_projections(shape: ModelShape) -> int:
    """The parameters of linear modules in the layers. A mixture's experts are none."""
    return sum(each.count * each.in_features * each.out_features for each in shape.linears)


def stored_dtype(job: Job) -> str:
    """The type that a trainer loads the weights in. `auto` is the checkpoint's own."""
    return job.shape.dtype if job.settings.dtype == "auto" else job.settings.dtype


def engine_weights_mib(job: Job, tensor_parallel: int) -> float:
    """On one GPU of an inference engine."""
    quantization = job.settings.quantization or job.shape.quantization
    return stored_bytes(job.shape, quantization, BF16) / tensor_parallel / MIB
