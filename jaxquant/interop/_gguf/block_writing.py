"""Which of GGUF's block types holds a QTensor unchanged, and its blocks of that type."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._core import blocks, formats
from jaxquant._core.scheme import format_of
from jaxquant._ops.qtensor import QTensor, TwoLevelQTensor
from jaxquant.interop import _exporting
from jaxquant.interop._gguf.block_packing import ONE_LEVEL, TWO_LEVELS
from jaxquant.interop._gguf.block_types import QUANTIZED
from jaxquant.interop._gguf.header_writing import block_of

_GROUP = 32
_SCALE_DTYPES = {"MXFP4": jnp.float8_e8m0fnu, "NVFP4": jnp.float8_e4m3fn}  # The rest have float16.


class Encoded(NamedTuple):
    """A weight's type, its blocks, which are made on demand, and NVFP4's factor for each matrix."""

    kind: str
    pieces: Iterable[np.ndarray]
    factor: np.ndarray | None = None


def encode(q: QTensor, preferred: str) -> Encoded:
    """Return the blocks that hold `q` unchanged. Of two types that do, `preferred` wins."""
    _exporting.check_orientation(q)
    if not q.size or not q.ndim or q.shape[-1] % _GROUP:
        raise ValueError(
            f"it has shape {q.shape}, and GGUF's quantized rows are multiples of {_GROUP}. Keep it "
            "float, with the rule None for its path."
        )
    if fault := _exporting.obstacle(q):
        raise _refusal(q, fault)
    if activations := _exporting.activations_of(q):
        raise _refusal(q, f"{activations} activations, since llama.cpp chooses its own")
    name = _type_of(q, preferred)
    pack, (length, _) = (ONE_LEVEL | TWO_LEVELS)[name], block_of(name)
    found = _levels(q, name) if isinstance(q, TwoLevelQTensor) else _scales(q, name)
    by_row = [array.reshape(q.size // q.shape[-1], -1) for array in found]

    def pieces() -> Iterator[np.ndarray]:
        for rows, codes in _exporting.code_rows(q):
            arrays = map(np.ascontiguousarray, (codes, *(array[rows] for array in by_row)))
            count = codes.size // length
            yield np.hstack(pack(*(array.view(np.uint8).reshape(count, -1) for array in arrays)))

    return Encoded(name, pieces(), _factor(q, name))


def _type_of(q: QTensor, preferred: str) -> str:
    """Return the type with the format and the groups of `q`."""
    fmt, block = format_of(q.scheme), blocks.per_axis(q.scheme.block, q.shape)
    types = TWO_LEVELS if isinstance(q, TwoLevelQTensor) else ONE_LEVEL
    schemes = {name: QUANTIZED[name][0] for name in types}
    names = [
        name
        for name, scheme in schemes.items()
        if format_of(scheme) in (fmt, formats.lookup(q.scheme.format))
        and scheme.symmetric == (q.offset is None)
    ]
    if not names:
        offsets = " with offsets" * (q.offset is not None)
        raise _refusal(q, f"{fmt.name} codes{offsets}")
    group = blocks.run_length(q.shape, block)
    fitting = [name for name in names if schemes[name].block == (group,)]
    if not fitting:
        sizes = [f"{name} has groups of {(schemes[name].block or ())[0]}" for name in names]
        raise _refusal(q, f"blocks of {block}, since {' and '.join(sizes)}")
    name = preferred if preferred in fitting else fitting[0]
    if q.shape[-1] % (length := block_of(name)[0]):
        raise _refusal(q, f"rows of {q.shape[-1]}, since {name} has blocks of {length}")
    return name


def _levels(q: TwoLevelQTensor, name: str) -> list[np.ndarray]:
    """Return the steps of each group, and then the factors of each block."""
    steps = list(map(_exporting.on_host, jax.tree.leaves(q.levels.steps)))
    groups = block_of(name)[0] * steps[0].size // q.size
    spread = jax.tree.leaves(q.levels.spread().factors)
    factors = [_exporting.finite("its scale", factor).reshape(-1, groups) for factor in spread]
    if any((factor != factor[:, :1]).any() for factor in factors):
        raise _refusal(q, f"groups that have been moved between the blocks of {name}")
    return [*steps, *(factor[:, 0] for factor in factors)]


def _scales(q: QTensor, name: str) -> list[np.ndarray]:
    """Return each group's scale, and any minimum."""
    dtype = jnp.dtype(_SCALE_DTYPES.get(name, np.float16))
    scale = _exporting.exactly(_exporting.finite("its scale", q.scale), dtype)
    if scale is None:
        raise _refusal(q, f"its {q.scale.dtype} scales, which {name} would round to {dtype}")
    if name == "NVFP4" and (scale < 0).any():
        raise _refusal(q, f"negative scales in {name}")
    fields = [scale]
    if q.offset is not None:
        offset = _exporting.finite("its offset", q.offset).astype(np.float32)
        with np.errstate(all="ignore"):
            minimum = (-offset * scale).astype(np.float16)
            if not np.array_equal(-minimum.astype(np.float32) / scale, offset):
                raise _refusal(q, f"its offsets, which {name} would round to float16 minimums")
        fields.append(minimum)
    return fields


def _factor(q: QTensor, name: str) -> np.ndarray | None:
    """Return the tensor scale of each matrix, which only NVFP4 has."""
    if q.tensor_scale is None:
        return None
    factor = _exporting.finite("its tensor scale", q.tensor_scale).astype(np.float32)
    stack = q.shape[:-2]
    first = factor[..., :1, :1] if q.ndim > 1 else factor[:1]
    if name != "NVFP4" or (factor != first).any():
        raise _refusal(q, f"these two levels of scale in {name}")
    return np.broadcast_to(first.reshape(first.shape[:-2] or 1), stack or 1)


def _refusal(q: QTensor, fault: str) -> ValueError:
    """The error that names the recipe of about the same size, among those that always fit."""
    fmt = format_of(q.scheme)
    if fmt.name == "float4_e2m1fn":
        recipe = f'"{fmt.name}", group={_GROUP}, scale_dtype="float8_e8m0fnu"'
    else:
        bits = 4 if fmt.bits <= 4 else 5 if fmt.bits == 5 else 8
        recipe = f'"int{bits}", group={_GROUP}, scale_dtype="float16"'
    recipe += ', method="search"' * (fmt.bits <= 5)
    return ValueError(
        f"GGUF cannot hold {fault}. Quantize it with jq.Recipe({recipe}), as the rule for its path "
        'or for "**", since a bare recipe and "*" make their own choice for an output layer.'
        + " Or import it without widen=True."
        * isinstance(q, TwoLevelQTensor)
    )
