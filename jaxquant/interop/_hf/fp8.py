"""The method "fp8" of transformers and vLLM: in tiles as DeepSeek and Qwen3 have it, or whole."""

import math
from collections.abc import Iterator

from jaxquant._core.blocks import Block
from jaxquant.interop._hf import activations, float_codes, orientation
from jaxquant.interop._hf.activations import FloatInputs, Inputs
from jaxquant.interop._hf.config import Config
from jaxquant.interop._hf.sharded_files import FLOATS, Shards, StoredWeight


def weights(config: Config, shards: Shards) -> Iterator[StoredWeight]:
    config.choice("expert_dtype", ("fp8",), None)
    has_tiles = config.values.get("weight_block_size") is not None
    tiles = config.sizes("weight_block_size", 2) if has_tiles else None
    for name in list(shards.files):
        # In spite of its name, `weight_scale_inv` multiplies the codes, as `weight_scale` does.
        scale = next((s for s in (f"{name}_scale_inv", f"{name}_scale") if s in shards), None)
        if scale is None or not (name.endswith("weight") or shards.describe(name).ndim > 1):
            continue
        shape = shards.describe(name).shape
        is_whole = shards.describe(scale).size == math.prod(shape[:-2])
        block: Block = (None if is_whole else 1, None)
        # A table has one `weight_scale`, even where the layers have tiles.
        block = tiles if tiles and not (is_whole and scale.endswith("_scale")) else block
        yield float_codes.stored_weight(
            shards,
            name,
            bits=8,
            block=block,
            scale=scale,
            scale_dtypes=FLOATS + float_codes.POWERS_OF_TWO,
            inputs=_inputs(config, shards, name, tiles),
        )


def _inputs(
    config: Config, shards: Shards, name: str, tiles: Block | None
) -> Inputs | FloatInputs | None:
    if orientation.is_table(name):
        return None
    if config.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static":
        prefix = name.removesuffix("weight") if name.endswith("weight") else f"{name}_"
        found = (n for n in (f"{prefix}input_scale", f"{prefix}activation_scale") if n in shards)
        scale = shards.optional(next(found, ""))
        return activations.static_inputs("float8_e4m3fn", scale, shards.describe(name).shape[:-2])
    if config.values.get("scale_fmt") == "ue8m0":
        return activations.POWERS_OF_TWO
    return Inputs("float8_e4m3fn", tiles[1] if tiles else None)
