"""GPTQ and AWQ, as AutoGPTQ, GPTQModel and AutoAWQ pack them.

Both keep `scales` as (groups, out), and `qzeros` likewise with its rows packed into int32. GPTQ's
`qweight` is (in, out), packed down its columns. AWQ's is packed along its rows.
"""

import re
from collections.abc import Callable, Collection, Iterator

import numpy as np

from jaxquant._core.scheme import Scheme
from jaxquant._ops.qtensor import QTensor
from jaxquant.interop._building import Builder, unpack_fields
from jaxquant.interop._hf.config import Config
from jaxquant.interop._hf.sharded_files import FLOATS, Shards, StoredWeight

_GROUP = "group_size q_group_size"
_BITS = "bits w_bit wbits"
# A word holds the even columns of its eight, and then the odd ones.
_AWQ_SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.int32)
# GPTQModel subtracts these words in turn from a row of packed zero points. They have a 1 in every
# field, except that the three words for 3 bits are in reverse order.
_SUBTRACTED = {
    2: [0x55555555],
    3: [0x24924924, 0x92492492, 0x49249249],
    4: [0x11111111],
    8: [0x01010101],
}


def gptq_weights(config: Config, shards: Shards) -> Iterator[StoredWeight]:
    layout = config.choice("checkpoint_format format", ("gptq", "gptq-v2"), "gptq")
    if config.get("is_marlin_format", bool, False):
        raise config.error("is_marlin_format", "false, since Marlin's layout is unsupported")
    if config.values.get("rotation"):
        raise ValueError(
            f"{config.where} sets rotation, which is unsupported: the weights are right only in a "
            "model that applies GPTQModel's Hadamard matrices to its activations. Choose a "
            "checkpoint without rotation."
        )
    config.choice("pack_dtype", ("int32",), None)
    for prefix in shards.prefixes_of("qweight"):
        yield gptq_weight(config, shards, prefix, layout == "gptq", _SUBTRACTED)


def awq_weights(config: Config, shards: Shards) -> Iterator[StoredWeight]:
    config.choice("version checkpoint_format format", ("gemm",), "gemm")
    if config.get("backend", str, "").lower() == "llm-awq":
        raise config.error("backend", "autoawq, since the layout of llm-awq is unsupported")
    for prefix in shards.prefixes_of("qweight"):
        yield awq_weight(_for_layer(config, prefix), shards, prefix)


def _for_layer(config: Config, prefix: str) -> Config:
    """Return a layer's settings, under the first of GPTQModel's `dynamic` overrides to match it."""
    dynamic = config.part("dynamic")
    for key in dynamic.values:
        if dynamic.matches(key.removeprefix("+:").removeprefix("-:"), prefix.removesuffix(".")):
            return Config(config.where, config.values | dynamic.part(key).values)
    return config


def _subtracted_words(config: Config, bits: int) -> list[int] | None:
    """Return the words that GPTQModel took from packed zero points, borrowing across fields.

    The result is None if the writer took 1 from each field by itself, so that a 0 wrapped round.
    """
    writer = str(config.part("meta").values.get("quantizer")).lower()
    if "gptqmodel" not in writer:
        return None
    found = re.search(r"gptqmodel:(\d+)\.(\d+)\.(\d+)", writer)
    version = tuple(map(int, found.groups())) if found else ()
    # Before 7.3.2, GPTQModel went by the model's width even in a layer that has another.
    width = bits if version >= (7, 3, 2) else config.choice(_BITS, _SUBTRACTED)
    if width != 3 and (version or width == bits):
        return _SUBTRACTED[width]
    # Fields of 3 bits wrap round since 7.0. That changed midway through the builds named 6.1.
    if version and version < (6, 1):
        return _SUBTRACTED[3]
    if version >= (7,) and bits == 3:
        return None
    raise ValueError(
        f"{config.where} has a {bits}-bit layer in a {width}-bit model, whose zero points each "
        f"release of GPTQModel stores differently, and meta.quantizer ({writer}) does not settle "
        'how. Name the release there, as in "gptqmodel:6.0.3", or save in the format gptq_v2.'
    )


def gptq_weight(
    model: Config, shards: Shards, prefix: str, less_one: bool, widths: Collection[int]
) -> StoredWeight:
    """Claim a layer with one of `widths`. With `less_one`, each zero point is stored less one."""
    config = _for_layer(model, prefix)
    bits, group = config.choice(_BITS, widths), config.size(_GROUP)
    subtracted = _subtracted_words(model, bits) if less_one else None
    words, outputs = shards.matrix(name := f"{prefix}qweight")
    inputs, order = words * 32 // bits, f"{prefix}g_idx"
    if order in shards:
        shards.expect(order, ("int32", "int64"))
        inputs = shards.describe(order).size
    elif config.get("desc_act", bool, False) and group and not config.values.get("static_groups"):
        shards.describe(order)  # This raises, since columns would get the wrong scales.
    shards.expect(name, ("int32",), (-(-inputs * bits // 32), outputs))

    def zero_points(packed: np.ndarray) -> np.ndarray:
        if subtracted:
            words = np.resize(np.array(subtracted, np.uint32), packed.shape[1])
            packed = packed.view(np.uint32) + words
        zeros = unpack_fields(packed, bits, outputs)
        return zeros + 1 & 2**bits - 1 if less_one and not subtracted else zeros

    def unpack_zeros(packed: np.ndarray) -> np.ndarray:
        zeros, middle = zero_points(packed), 2 ** (bits - 1)
        # Only a symmetric file reveals a wrong format, which would put every weight a step off.
        if config.get("sym", bool, False) and (zeros == middle + (1 if less_one else -1)).all():
            raise ValueError(
                f"{config.where} says that it is symmetric, and its zero points are {zeros[0, 0]}, "
                f'not {middle}. Set checkpoint_format to "{"gptq_v2" if less_one else "gptq"}".'
            )
        return zeros

    def unpack_rows(packed: np.ndarray, rows: slice) -> np.ndarray:
        return unpack_fields(packed[:, rows].T, bits, inputs)

    return _weight(shards, prefix, bits, group, (outputs, inputs), unpack_rows, unpack_zeros)


def awq_weight(config: Config, shards: Shards, prefix: str) -> StoredWeight:
    bits, group = config.choice(_BITS, (4,), 4), config.size(_GROUP, 128)
    inputs, words = shards.matrix(name := f"{prefix}qweight")
    shards.expect(name, ("int32",))

    def columns(packed: np.ndarray) -> np.ndarray:
        """Unpack the eight columns of each word, and return them as rows."""
        transposed = np.ascontiguousarray(packed.T)[:, None]
        return ((transposed >> _AWQ_SHIFTS[:, None]).astype(np.uint8) & 15).reshape(-1, len(packed))

    def unpack_rows(packed: np.ndarray, rows: slice) -> np.ndarray:
        return columns(packed[:, rows.start // 8 : rows.stop // 8])

    shape = 8 * words, inputs
    divisors = _activation_divisors(shards, prefix, inputs)
    return _weight(
        shards, prefix, bits, group, shape, unpack_rows, lambda z: columns(z).T, divisors
    )


def _activation_divisors(shards: Shards, prefix: str, inputs: int) -> str | None:
    """Claim the tensor, if any, by which AutoAWQ divides the GELU that feeds this layer.

    The float model has no such step, so the division has to become part of the weight.
    """
    parent = re.sub(r"[^.]*\.$", "", prefix)
    for name in (f"{parent}act.scales", f"{parent}gelu_impl.scales"):
        if name in shards and shards.describe(name).shape == (inputs,):
            if name in shards.claimed:
                raise shards.error(name, "fits the inputs of two layers, and belongs to only one")
            shards.expect(name, FLOATS)
            return name
    return None


def _weight(
    shards: Shards,
    prefix: str,
    bits: int,
    group: int | None,
    shape: tuple[int, int],
    unpack_rows: Callable[[np.ndarray, slice], np.ndarray],
    unpack_zeros: Callable[[np.ndarray], np.ndarray],
    divisors: str | None = None,
) -> StoredWeight:
    outputs, inputs = shape
    groups = -(-inputs // (group or inputs))
    shards.expect(f"{prefix}scales", FLOATS, (groups, outputs))
    shards.expect(f"{prefix}qzeros", ("int32",), (groups, -(-outputs * bits // 32)))
    permutation = activation_order(shards, f"{prefix}g_idx", inputs, group)

    def build(builder: Builder) -> QTensor:
        packed, scale = shards.read(f"{prefix}qweight"), shards.read(f"{prefix}scales").T
        return builder.quantized(
            Scheme(f"uint{bits}", (1, group)),
            shape,
            scale.dtype,
            lambda rows: [unpack_rows(packed, rows)],
            scale,
            unpack_zeros(shards.read(f"{prefix}qzeros")).T,
            permutation=permutation,
            input_scale=1 / shards.read(divisors).astype(np.float32) if divisors else None,
        )

    return StoredWeight(f"{prefix}weight", f"{prefix}qweight", build)


def activation_order(
    shards: Shards, name: str, inputs: int, group: int | None
) -> np.ndarray | None:
    """Return the order of columns that brings each group together, or None if they are in it."""
    if name not in shards:
        return None
    shards.expect(name, ("int32", "int64"), (inputs,))
    groups, ordered = shards.read(name), np.arange(inputs) // (group or inputs)
    if np.array_equal(groups, ordered):
        return None
    permutation = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[permutation], ordered):
        raise shards.error(name, f"does not put the columns into groups of {group or inputs}")
    return permutation
