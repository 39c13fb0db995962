"""The checkpoints that NVIDIA's ModelOpt exports, in fp8, NVFP4 and the MX formats."""

import functools
from collections.abc import Iterator

from jaxquant.interop._hf import activations, float_codes
from jaxquant.interop._hf.activations import Inputs
from jaxquant.interop._hf.config import Config
from jaxquant.interop._hf.sharded_files import Shards, StoredWeight

_FP8 = ("fp8", "fp8-per-channel-per-token", "fp8-pb-wo", "mxfp8")
_ALGORITHMS = (*_FP8, "nvfp4", "w4a16-nvfp4", "mxfp4", "w4a16-mxfp4")


def weights(config: Config, shards: Shards) -> Iterator[StoredWeight]:
    is_mixed = config.choice("quant_algo", (*_ALGORITHMS, "mixed-precision")) == "mixed-precision"
    for prefix in shards.prefixes_of("weight_scale"):
        layer = prefix.removesuffix(".")
        yield _weight(
            config.part("quantized_layers").part(layer) if is_mixed else config, shards, prefix
        )


def _weight(config: Config, shards: Shards, prefix: str) -> StoredWeight:
    algorithm, name = config.choice("quant_algo", _ALGORITHMS), f"{prefix}weight"
    shards.matrix(name)  # A stack of experts may be stored in either orientation.
    stored = functools.partial(
        float_codes.stored_weight,
        shards,
        name,
        bits=8 if algorithm in _FP8 else 4,
        scale=f"{name}_scale",
    )
    if algorithm == "fp8":
        inputs = activations.static_inputs("float8_e4m3fn", shards.optional(f"{prefix}input_scale"))
        return stored(block=(None, None), inputs=inputs)
    if algorithm == "fp8-per-channel-per-token":
        return stored(block=(1, None), inputs=Inputs("float8_e4m3fn"))
    if algorithm == "fp8-pb-wo":
        return stored(block=(config.size("group_size", 128),) * 2)
    if algorithm == "mxfp8":
        inputs = activations.POWERS_OF_TWO
        return stored(block=(1, 32), scale_dtypes=float_codes.POWERS_OF_TWO, inputs=inputs)
    stored = functools.partial(stored, inputs=None if "a16" in algorithm else activations.FP4)
    if "mxfp4" in algorithm:
        return stored(block=(1, 32), scale_dtypes=float_codes.POWERS_OF_TWO)
    block = 1, config.size("group_size", 16)
    return stored(block=block, scale_dtypes=("float8_e4m3fn",), factor=f"{name}_scale_2")
