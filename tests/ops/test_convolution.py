import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from jaxquant import testing

NHWC = ("NHWC", "HWIO", "NHWC")


def values(x):
    """`scale * (code - offset)` in float64, for integer formats."""
    if not isinstance(x, jq.QTensor):
        return np.float64(x)
    block = (1,) * x.ndim + x.scheme.block
    sizes = zip(x.shape, block[-x.ndim :], strict=True)
    at = np.ix_(*(np.arange(n) // (size or n) for n, size in sizes))
    offset = 0 if x.offset is None else np.float64(x.offset)[at]
    return np.float64(x.scale)[at] * (np.float64(x.unpack()) - offset)


def reference(x, w, strides, pads, spread=(1, 1), dilation=(1, 1), features=1, batches=1):
    """A convolution of NHWC by HWIO, from its definition."""
    x, w = values(x), values(w)
    lengths = [(n - 1) * s + 1 for n, s in zip(x.shape[1:3], spread, strict=True)]
    wide = np.zeros((len(x), *lengths, x.shape[3]))
    wide[:, :: spread[0], :: spread[1]] = x
    wide = np.pad(wide, [(0, 0), *np.maximum(pads, 0), (0, 0)])
    (top, bottom), (left, right) = np.maximum(np.negative(pads), 0)
    wide = wide[:, top : wide.shape[1] - bottom, left : wide.shape[2] - right]
    spans = [(n - 1) * d + 1 for n, d in zip(w.shape[:2], dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(wide, spans, (1, 2))
    windows = windows[:, :: strides[0], :: strides[1], :, :: dilation[0], :: dilation[1]]
    groups = features * batches
    pairs = zip(np.split(windows, groups, 3 * (features > 1)), np.split(w, groups, 3), strict=True)
    return np.concatenate([np.einsum("nhwcij,ijco->nhwo", a, b) for a, b in pairs], -1)


# Strides, padding, the two dilations, and the two group counts.
WINDOWS = {
    "strided": ((2, 1), ((1, 2), (0, 1)), (1, 1), (1, 2), 1, 1),
    "transposed": ((1, 2), ((2, -1), (3, 1)), (2, 3), (2, 1), 1, 1),
    "grouped": ((1, 1), ((1, 1), (1, 1)), (1, 1), (1, 1), 2, 1),
    "depthwise": ((1, 1), ((1, 1), (0, 0)), (1, 1), (1, 1), 6, 1),
    "batch groups": ((1, 1), ((0, 1), (1, 0)), (1, 1), (1, 1), 1, 2),
}
EXAMPLE = jq.Scheme("uint8", (None, None, None))
CHANNEL = jq.Scheme("int4", (None, None, None, 1), symmetric=False)
RAGGED = jq.Scheme("int8", (3, 2, 1, 4), symmetric=False), jq.Scheme("int3", (2, None, 2, 4))


def operands(x_scheme, w_scheme, features=1):
    x = testing.make_array("normal", (4, 5, 6, 6)) + 1
    w = testing.make_array("normal", (3, 2, 6 // features, 6))
    return (a if s is None else jq.quantize(a, s) for a, s in ((x, x_scheme), (w, w_scheme)))


def convolve(x, w, strides, pads, spread, dilation, *groups, **options):
    return jq.conv_general_dilated(x, w, strides, pads, spread, dilation, NHWC, *groups, **options)


@pytest.mark.parametrize(
    ("window", "schemes"),
    [
        *((window, (EXAMPLE, CHANNEL)) for window in WINDOWS),
        ("grouped", (None, CHANNEL)),
        ("strided", (EXAMPLE, None)),
        ("grouped", RAGGED),
        ("batch groups", RAGGED),
    ],
)
def test_against_the_definition(window, schemes):
    x, w = operands(*schemes, WINDOWS[window][4])
    y = convolve(x, w, *WINDOWS[window], precision="highest")
    testing.assert_product(y, reference(x, w, *WINDOWS[window]), tolerance=1e-5)


@pytest.mark.parametrize("numbers", [None, ("CWNH", "WOHI", "HCWN")])
def test_named_padding_and_other_axis_orders(numbers):
    x, w = operands(EXAMPLE, CHANNEL)
    lhs, rhs, _ = numbers or ("NCHW", "OIHW", "NCHW")
    x, w = x.transpose([*map("NHWC".index, lhs)]), w.transpose([*map("HWIO".index, rhs)])
    options = (2, 2), "SAME", None, (1, 2), numbers, 1, 1, "highest"
    expected = lax.conv_general_dilated(jq.dequantize(x), jq.dequantize(w), *options)
    testing.assert_product(jq.conv_general_dilated(x, w, *options), expected, tolerance=1e-5)


def test_integers_accumulate_exactly():
    # The sum passes 2**24 on its way to 255, so float32 would lose it.
    codes = np.repeat([255, -255, 1], [4001, 4001, 1]).reshape(1, -1, 1)
    w = jq.QTensor.from_codes(codes, 1.0, scheme="int16")
    x = jq.QTensor.from_codes(np.full(codes.shape, 127), 1.0, np.int8(-128), scheme="int8")
    assert jq.conv_general_dilated(x, w, (1,), [(1, 0)]).tolist() == [[[0.0, 255.0]]]


def test_bfloat16():
    x, w = operands(None, CHANNEL)
    x, w = jnp.bfloat16(x), w.astype(jnp.bfloat16)
    y = convolve(x, w, *WINDOWS["strided"])
    assert y.dtype == jnp.bfloat16
    testing.assert_product(y, reference(x, w, *WINDOWS["strided"]))


def test_the_gradient_keeps_only_the_packed_weight():
    x, w = operands(None, CHANNEL)
    window = WINDOWS["transposed"]
    y, pull = jax.vjp(lambda x: convolve(x, w, *window), jnp.asarray(x))
    _, expected = jax.vjp(lambda x: convolve(x, jq.dequantize(w), *window), jnp.asarray(x))
    testing.assert_product(pull(y)[0], expected(y)[0])
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pull)) <= w.nbytes


def test_scales_of_two_integer_operands_get_gradients():
    x, w = operands(EXAMPLE, CHANNEL)

    def loss(scale, through):
        q = jq.QTensor.from_codes(w.unpack(), scale, w.offset, scheme=CHANNEL)
        return convolve(through(x), through(q), *WINDOWS["strided"]).sum()

    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    testing.assert_product(gradient(w.scale, lambda q: q), gradient(w.scale, jq.dequantize))


def test_explain_and_errors():
    x, w = operands(None, CHANNEL)
    [use] = jq.explain(lambda w: convolve(x, w, *WINDOWS["strided"]), w)
    assert (use.path, use.reason) == ("xla", "convolutions have no kernel")
    with pytest.raises(ValueError, match="no kernel"):
        convolve(x, w, *WINDOWS["strided"], implementation="pallas")
    with pytest.raises(ValueError, match="feature dimension"):
        convolve(x[..., :4], w, *WINDOWS["strided"])
    assert convolve(x[:0], w, *WINDOWS["strided"]).shape == (0, 3, 5, 6)
