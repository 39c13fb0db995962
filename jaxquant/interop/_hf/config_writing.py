"""The config.json of an export: the model's own, with compressed-tensors' `quantization_config`."""

import collections
import json
import re
from collections.abc import Collection, Mapping

from jaxquant._files.fields import Record

HEAD = "lm_head"  # This is what Transformers' causal language models call their output layer.
_VERSION = "0.21.0"  # The release of compressed-tensors whose layouts these are.
_OF_QUANTIZATION = ("quantization_config", "compression_config")
_CAUSAL = ("ForCausalLM", "LMHeadModel")


def parsed(config: Mapping[str, object]) -> Record:
    """Return a copy of `config` in JSON's own types."""
    if not isinstance(config, Mapping):
        raise TypeError(
            f"config must be the dict in the model's config.json, got {type(config).__name__}."
        )
    try:
        return json.loads(json.dumps(dict(config)))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"config cannot be written as JSON ({error}). Convert that value."
        ) from None


def parts_of(config: Record) -> list[Record]:
    """Return the config, and that of its language model if it has one apart."""
    return [config, *([part] if isinstance(part := config.get("text_config"), dict) else [])]


def untie(
    config: Record, matrices: Mapping[str, tuple[int, ...]], quantized: Collection[str]
) -> str | None:
    """Clear the config's tie if it is of a quantized table, which Transformers cannot tie.

    `matrices` has the shape of each layer's weight. This returns the table that has to be stored
    again as the output layer, or None if there is no need.
    """
    parts = parts_of(config)
    classes = config.get("architectures") or ()
    is_causal = any(str(name).endswith(_CAUSAL) for name in classes)
    sizes = {part.get("vocab_size") for part in parts}
    tables = [layer for layer, shape in matrices.items() if shape[0] in sizes]
    # A config may leave the tie out where it is its model's default.
    ties = [part["tie_word_embeddings"] for part in parts if "tie_word_embeddings" in part]
    if not (any(ties) if ties else is_causal) or not set(tables) & set(quantized):
        return None
    has_head = HEAD in matrices
    if config.get("is_encoder_decoder") or (classes and not is_causal) or tables == [HEAD]:
        raise ValueError(
            f"{tables[0]}.weight is quantized, and the config ties it to another layer, which "
            "Transformers cannot load. Keep it float, with the rule None for its path."
        )
    for part in parts:
        part["tie_word_embeddings"] = False
    return (
        None if has_head else min(set(tables) & set(quantized), key=lambda name: (len(name), name))
    )


def encode(
    config: Record, groups: Mapping[str, Record], floats: Collection[str], has_cache_scales: bool
) -> str:
    """Return the text of config.json. `groups` has each quantized layer's settings."""
    earlier = [part.pop(key, None) for part in parts_of(config) for key in _OF_QUANTIZATION]
    cache = next((e.get("kv_cache_scheme") for e in earlier if isinstance(e, dict)), None)
    if groups:
        layers = collections.defaultdict(list)
        for layer, group in groups.items():
            layers[json.dumps(group)].append(layer)
        counts = collections.Counter(map(_pattern, [*groups, *floats]))
        formats = {group["format"] for group in groups.values()}
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "version": _VERSION,
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {
                f"group_{index}": {"targets": _targets(own, counts), **json.loads(group)}
                for index, (group, own) in enumerate(layers.items())
            },
            # vLLM wants every linear layer either in a group or here, even a tied output layer.
            "ignore": sorted({*floats, HEAD} - groups.keys()),
            "kv_cache_scheme": cache if has_cache_scales else None,
        }
    return json.dumps(config, indent=2) + "\n"


def _pattern(layer: str) -> str:
    """Return the regular expression for `layer` in any block or expert."""
    return r"\.".join(r"\d+" if part.isdecimal() else re.escape(part) for part in layer.split("."))


def _targets(layers: Collection[str], counts: Mapping[str, int]) -> list[str]:
    """Name just these `layers`. `counts` says how many of all layers have each pattern.

    vLLM translates names to its own, and leaves patterns as they are. So only experts get a
    pattern, since readers compare each of those thousands with each target.
    """
    alike = collections.defaultdict(list)
    for layer in layers:
        alike[_pattern(layer)].append(layer)
    targets = []
    for pattern, own in alike.items():
        are_experts = pattern.count(r"\d+") > 1 and len(own) == counts[pattern]
        targets += [f"re:^{pattern}$"] if are_experts else own
    return targets
