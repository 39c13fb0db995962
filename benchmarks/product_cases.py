"""The products that are timed."""

from typing import NamedTuple

import jax.numpy as jnp

import jaxquant as jq

FP8, FP4 = "float8_e4m3fn", "float4_e2m1fn"
WEIGHTS = {
    "int4": jq.Scheme("int4", (128, 1), scale_dtype=jnp.bfloat16),
    "int4 affine": jq.Scheme("int4", (128, 1), symmetric=False, scale_dtype=jnp.bfloat16),
    "int4 in 64s": jq.Scheme("int4", (64, 1), scale_dtype=jnp.bfloat16),
    "int4 transposed": jq.Scheme("int4", (1, 128), scale_dtype=jnp.bfloat16),
    "nf4": jq.Scheme("nf4", (64, 1), scale_dtype=jnp.bfloat16),
    "mxfp4": jq.Scheme(FP4, (32, 1), scale_dtype=jnp.float8_e8m0fnu),
    "nvfp4": jq.Scheme(FP4, (16, 1), scale_dtype=jnp.float8_e4m3fn),
    "int8": jq.Scheme("int8", (None, 1)),
    "fp8": jq.Scheme(FP8, (None, 1)),
}
# Activations are quantized by token: within the timed call, or beforehand if "alone".
WEIGHTS |= {
    f"{name} x {name}{end}": WEIGHTS[name] for name in ("int8", "fp8") for end in ("", " alone")
}
# With fast accumulation.
WEIGHTS |= {f"fp8 x fp8 fast{end}": WEIGHTS["fp8"] for end in ("", " alone")}
# Activations are quantized in groups of 128.
WEIGHTS |= {f"fp8 x fp8 in blocks{end}": jq.Scheme(FP8, (128, 128)) for end in ("", " alone")}
WEIGHTS["int4 transposed, float32"] = WEIGHTS["int4 transposed"]


class Case(NamedTuple):
    k: int
    n: int
    m: int
    work: str
    with_peers: bool = False


def _cases(k: int, n: int, tokens: tuple[int, ...], *works: str, peers: bool = False) -> list[Case]:
    return [Case(k, n, m, work, peers) for m in tokens for work in works]


_SHAPES = (4096, 4096), (4096, 14336), (14336, 4096), (8192, 28672)
_INT4 = "int4", "int4 affine", "int4 in 64s"
CASES = sorted(
    [
        *(c for shape in _SHAPES for c in _cases(*shape, (1, 16), *_INT4, "int8", peers=True)),
        *_cases(4096, 14336, (128,), *_INT4, peers=True),
        *_cases(4096, 14336, (1, 16), "fp8", peers=True),
        *_cases(4096, 14336, (2,), "int8", "fp8", peers=True),
        *_cases(4096, 14336, (16,), "nf4", "mxfp4", "nvfp4", peers=True),
        *_cases(4096, 14336, (4096,), *(work for work in WEIGHTS if " x " in work), peers=True),
        *_cases(4096, 14336, (1, 16), "int8 x int8", "fp8 x fp8 fast", peers=True),
        *_cases(4096, 14336, (16,), "fp8 x fp8", "fp8 x fp8 alone", peers=True),
        *_cases(4096, 14336, (16, 4096), "int4 transposed", "int4 transposed, float32"),
        *_cases(4096, 14336, (13,), "int4", "int8"),
        *_cases(4096, 14336, (256, 4096, 8192), "int4", "int8", peers=True),
        *_cases(14336, 4096, (256, 640, 8192), "int4", "int8"),
        *_cases(14336, 4096, (384,), "int4", "int8", peers=True),
        *_cases(4096, 4096, (100, 640), "int4", "int8", peers=True),
        *_cases(4096, 4096, (4096, 8192), "int4", "int8"),
        *_cases(8192, 28672, (2048, 4096, 8192), "int4", "int8"),
        # No rule was fitted to these.
        *_cases(4096, 4096, (1900,), "int4", "int8"),
        *_cases(14336, 4096, (5000,), "int4", "int8"),
        *_cases(5120, 13824, (4,), "int4 affine", peers=True),
        *_cases(18944, 3584, (1,), "int4 affine", "int8", peers=True),
    ]
)
