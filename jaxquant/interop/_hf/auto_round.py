"""Intel's auto-round, which packs integers as GPTQ or AWQ do, and floats as compressed-tensors."""

from collections.abc import Iterator

from jaxquant.interop._hf import activations, float_codes, gptq
from jaxquant.interop._hf.config import Config
from jaxquant.interop._hf.sharded_files import Shards, StoredWeight

# Each packing, under its names in every release. Those before 0.5 also name the kernel to run on.
_PACKINGS = {
    "auto-round:auto-gptq": "gptq",
    "auto-round:gptq": "gptq",
    "auto-round:gptq:exllamav2": "gptq",
    "auto-gptq:exllamav2": "gptq",
    "auto-round": "gptq-v2",
    "auto-round:gptqmodel": "gptq-v2",
    "auto-round:exllamav2": "gptq-v2",
    "auto-round:auto-awq": "awq",
    "auto-round:awq": "awq",
    "auto-round:llm-compressor": "floats",
}
_FLOATS = ("mx-fp", "mx-fp4", "mx-fp8", "nv-fp", "nv-fp4")


def weights(config: Config, shards: Shards) -> Iterator[StoredWeight]:
    for key in ("rotation_config", "spinquant_config"):
        if config.values.get(key):
            raise config.error(key, "absent, since rotations of activations are unsupported")
    config.choice("data_type", ("int", *_FLOATS), "int")
    packing = _PACKINGS[config.choice("packing_format backend", _PACKINGS)]
    for prefix in shards.prefixes_of("weight_scale" if packing == "floats" else "qweight"):
        layer = _for_layer(config, prefix.removesuffix("."))
        has_float_inputs = layer.get("act_bits", int, 16) > 8
        if packing == "floats":
            yield _floats(layer, shards, f"{prefix}weight", has_float_inputs)
        elif not has_float_inputs:
            raise layer.error("act_bits", "16, since its integers with activations are unsupported")
        elif packing == "awq":
            yield gptq.awq_weight(layer, shards, prefix)
        else:
            yield gptq.gptq_weight(layer, shards, prefix, packing == "gptq", range(2, 9))


def _for_layer(config: Config, layer: str) -> Config:
    """Return a layer's settings, under the override with its name, or else the first pattern's."""
    extra = config.part("extra_config")
    patterns = (key for key in extra.values if extra.matches(f".*?(?:{key})", layer))
    key = layer if layer in extra.values else next(patterns, "")
    own = {name: value for name, value in extra.part(key).values.items() if value is not None}
    return Config(config.where, config.values | own)


def _floats(config: Config, shards: Shards, name: str, has_float_inputs: bool) -> StoredWeight:
    is_mx = config.choice("data_type", _FLOATS).startswith("mx")
    bits = config.choice("bits", (4, 8) if is_mx else (4,))
    inputs = activations.POWERS_OF_TWO if is_mx else activations.FP4
    return float_codes.stored_weight(
        shards,
        name,
        bits=bits,
        block=(1, config.size("group_size")),
        scale=f"{name}_scale",
        scale_dtypes=float_codes.POWERS_OF_TWO if is_mx else ("float8_e4m3fn",),
        codes=f"{name}_packed" if bits == 4 else name,
        divisor=None if is_mx else f"{name}_global_scale",
        inputs=None if has_float_inputs else inputs,
    )
