"""Hypothesis strategies and hostile data, shared by the tests.

Each new scheme, shape or dtype costs an XLA compilation and new values cost nothing. So the
strategies draw the former, and a test runs every array of `hostile_arrays` through each draw.
"""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import jaxquant as jq
from jaxquant import testing

WIDTHS = (2, 3, 4, 5, 6, 7, 8, 16)
SIGNED_FORMATS = tuple(f"int{bits}" for bits in WIDTHS)
UNSIGNED_FORMATS = tuple(f"uint{bits}" for bits in WIDTHS)
INTEGER_FORMATS = SIGNED_FORMATS + UNSIGNED_FORMATS
FLOAT_FORMATS = ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn")
NAMED_FORMATS = (*INTEGER_FORMATS, *FLOAT_FORMATS, "nf4")
CODEBOOKS = (
    (-1.0, 1.0),
    (-3.0, -0.1, 0.0, 0.7, 2.0),
    (0.03125, 0.1, 0.25),
    tuple(float(v) for v in np.sinh(np.linspace(-3, 4, 256))),
)
INPUT_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
SCALE_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float8_e8m0fnu, jnp.float8_e4m3fn)

seeds = st.integers(0, 2**16)
input_dtypes = st.sampled_from(INPUT_DTYPES)
# Each family is drawn as often as the others, however many members it has.
formats = st.one_of(
    st.sampled_from(SIGNED_FORMATS),
    st.sampled_from(UNSIGNED_FORMATS),
    st.sampled_from(FLOAT_FORMATS),
    st.sampled_from(("nf4", *CODEBOOKS)),
)


def shapes(min_rank=1, max_rank=3):
    """Small shapes with no empty axis, and lengths that rarely fill a byte or a block."""
    lengths = st.sampled_from((7, 8, 3, 13, 2, 1, 16, 33))
    return st.lists(lengths, min_size=min_rank, max_size=max_rank).map(tuple)


def blocks(rank):
    """Blocks for that rank: per tensor, whole axes, groups, tiles, and longer than any axis."""
    if rank == 0:
        return st.none()
    sizes = st.sampled_from((4, None, 1, 3, 2, 8, 64))
    return st.sampled_from((*range(rank, 0, -1), None)).flatmap(
        lambda axes: st.none() if axes is None else st.tuples(*[sizes] * axes)
    )


@st.composite
def schemes(draw, rank, formats=formats, scale_dtypes=SCALE_DTYPES):
    """Any valid scheme for an array of that rank."""
    name, options = draw(formats), {}
    if name in SIGNED_FORMATS:
        rules = ({"symmetric": False}, {}, {"calibration": "full_range"})
        options = {**draw(st.sampled_from(rules)), "narrow": draw(st.booleans())}
    scale_dtype = draw(st.sampled_from(scale_dtypes))
    return jq.Scheme(name, draw(blocks(rank)), scale_dtype=scale_dtype, **options)


@st.composite
def layouts(draw, shapes=None, formats=formats, scale_dtypes=SCALE_DTYPES):
    """A shape, and a scheme that fits it."""
    shape = draw(_SHAPES if shapes is None else shapes)
    return shape, draw(schemes(len(shape), formats, scale_dtypes))


_SHAPES = shapes()


def hostile_arrays(shape, scheme, dtype, seed):
    """Yield every kind of test tensor, then data from the whole range of `dtype`."""
    for kind in testing.KINDS:
        yield testing.make_tensor(kind, shape, scheme, dtype=dtype, seed=seed).original

    rng = np.random.default_rng(seed)
    info = ml_dtypes.finfo(dtype)
    exponents = (int(info.minexp) - 3, int(info.maxexp) - 1)
    unit = rng.uniform(-1, 1, shape)
    yield np.asarray(np.abs(unit) + 4, dtype)
    yield np.asarray(-np.abs(unit), dtype)
    yield np.asarray(unit * float(info.max), dtype)
    yield np.asarray(unit * float(info.smallest_normal) * 4, dtype)
    yield np.asarray(np.ldexp(unit, rng.integers(*exponents, shape)), dtype)
    for exponent in rng.integers(*exponents, 4):
        yield np.asarray(np.ldexp(unit, exponent), dtype)

    rare = [np.nan, np.inf, -np.inf, 0.0, -0.0, float(info.max), float(info.smallest_subnormal)]
    for share in (0.05, 0.5):
        yield np.where(rng.random(shape) < share, rng.choice(rare, shape), unit).astype(dtype)
