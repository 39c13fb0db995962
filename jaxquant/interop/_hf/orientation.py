"""Which weights a tool stores as the transpose of the float checkpoint's tensor.

GPTQ, AWQ, auto-round and bitsandbytes turn every layer that they quantize into a linear layer of
shape (out, in). A checkpoint does not record a layer's class, so its config and names decide.
"""

import re

from jaxquant._core.types import Shape
from jaxquant.interop._hf.config import Config

# These models have Transformers' Conv1D, of shape (in, out). Others use the same names for Linear.
_CONV1D_MODELS = r"gpt2|gpt-sw3|openai-gpt|imagegpt|decision_transformer|clvp.*|jais|btlm"
_CONV1D_LAYERS = r"c_attn|q_attn|c_proj|c_fc2?"
_TOKEN_TABLES = r"embed_tokens|embed_in|wte|((word|tok)_)?embeddings?"
_TABLES = r"(.*_)?(emb|embeds?|embeddings?)|embed_(tokens|positions|in).*|w[tp]e|shared"


def layer_of(name: str) -> str:
    """Return the own name of the layer that holds the tensor `name`."""
    return name.removesuffix(".weight").rpartition(".")[2]


def is_in_a_block(name: str) -> bool:
    return re.search(r"(^|\.)\d+\.", name) is not None


def is_table(name: str) -> bool:
    """Whether the name is that of an embedding table."""
    return re.fullmatch(_TABLES, layer_of(name)) is not None


def is_token_table(name: str) -> bool:
    return re.fullmatch(_TOKEN_TABLES, layer_of(name)) is not None


def is_conv1d(model: Config, layer: str) -> bool:
    """Whether the float checkpoint has this layer's weight as (in, out)."""
    is_of_model = any(re.fullmatch(_CONV1D_MODELS, str(t)) for t in model.anywhere("model_type"))
    return is_of_model and re.fullmatch(_CONV1D_LAYERS, layer) is not None


def is_transposed(model: Config, method: str | None, name: str, shape: Shape) -> bool:
    """Whether the weight `name`, which `method` stored with `shape`, has to be transposed back."""
    if method == "mxfp4":
        return True  # gpt-oss has float experts of shape (in, out).
    if method in ("compressed-tensors", "fp8", "modelopt") or len(shape) != 2:
        return False
    if re.fullmatch(_CONV1D_LAYERS, layer := layer_of(name)):
        return is_conv1d(model, layer)
    # GPTQModel stores an embedding table as a layer whose inputs are the vocabulary.
    reads_vocabulary = shape[1] in model.anywhere("vocab_size") and shape[1] != shape[0]
    return method == "gptq" and (
        is_token_table(name) or (reads_vocabulary and not is_in_a_block(name))
    )
