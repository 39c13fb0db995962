"""fake_quantize beside PyTorch's learnable fake-quantize, on the CPU.

Run with `pytest -m peers -s tests/peers`, which prints the counts in docs/gradients.md.
"""

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.testing import assert_close, assert_equal

pytestmark = pytest.mark.peers

f32 = np.float32
RANGES = {"int4": (-8, 7), "int8": (-128, 127), "uint8": (0, 255)}
both_kinds = pytest.mark.parametrize("per_channel", [False, True], ids=["tensor", "channel"])


def ours(name, x, scale, offset, dy):
    """The values, dx, ds and dz, for a matrix with one scale or with one for each row."""
    scheme = jq.Scheme(name, (None,))

    def fake(x, scale, offset):
        return jq.fake_quantize(x, scheme, scale=scale[:, None], offset=offset[:, None])

    y, backward = jax.vjp(fake, x, scale, offset)
    return [np.asarray(array) for array in (y, *backward(dy))]


def theirs(name, x, scale, offset, dy, per_channel, grad_factor=1.0):
    # Imported here, so that a run that deselects these tests neither loads it nor skips.
    torch = pytest.importorskip("torch")
    inputs = [torch.tensor(array, requires_grad=True) for array in (x, scale, offset)]
    if per_channel:
        y = torch._fake_quantize_learnable_per_channel_affine(
            *inputs, 0, *RANGES[name], grad_factor
        )
    else:
        y = torch._fake_quantize_learnable_per_tensor_affine(*inputs, *RANGES[name], grad_factor)
    y.backward(torch.tensor(dy))
    return [y.detach().numpy(), *(tensor.grad.numpy() for tensor in inputs)]


def one_element(x, scale, offset):
    return f32([[x]]), f32([scale]), f32([offset]), f32([[1]])


@both_kinds
@pytest.mark.parametrize("name", RANGES)
def test_they_agree_away_from_ties(name, per_channel):
    rng, (lo, hi) = np.random.default_rng(0), RANGES[name]
    x, dy = rng.standard_normal((2, 1024, 1024), f32)
    channels = len(x) if per_channel else 1
    scale = f32(rng.uniform(3, 5, channels) / (hi - lo))
    offset = f32((lo + hi + 1) // 2 + rng.uniform(-2, 2, channels))
    if not per_channel:
        offset = np.abs(offset)  # See the test of negative offsets.
    y, dx, *_ = ours(name, x, scale, offset, dy)
    their_y, their_dx, *_ = theirs(name, x, scale, offset, dy, per_channel)

    quotient = x / scale[:, None]
    near_a_tie = np.abs(quotient % 1 - 0.5) <= 2**-22 * (np.abs(quotient) + hi)
    assert not np.any(((y != their_y) | (dx != their_dx)) & ~near_a_tie)

    dy = np.where(near_a_tie, 0, dy)
    *_, ds, dz = ours(name, x, scale, offset, dy)
    *_, their_ds, their_dz = theirs(name, x, scale, offset, dy, per_channel)
    errors = [np.abs(a - b).max() / np.abs(a).max() for a, b in ((ds, their_ds), (dz, their_dz))]
    print(
        f"\n{name}, {channels} scales, {np.mean(dx == 0):.1%} clipped: of {x.size}, "
        f"{np.sum(y != their_y)} values and {np.sum(dx != their_dx)} dx differ; "
        f"ds by {errors[0]:.1e}, dz by {errors[1]:.1e}"
    )
    assert max(errors) < 1e-4


def test_the_per_tensor_backward_pass_reads_a_negative_offset_as_one_higher():
    x, dy = np.random.default_rng(0).standard_normal((2, 1024, 1024), f32)
    # Odd sixteenths are never halfway between two quarters.
    x, scale = np.floor(8 * x) / 8 + 1 / 16, f32([0.25])
    y, dx, *_ = ours("int4", x, scale, f32([-2]), dy)
    their_y, their_dx, *_ = theirs("int4", x, scale, f32([-2]), dy, per_channel=False)
    assert_equal(their_y, y)
    assert_equal(their_dx, ours("int4", x, scale, f32([-1]), dy)[1])
    print(f"\nWith an offset of -2, {np.sum(dx != their_dx)} of {x.size} dx differ")


def test_the_reciprocal_moves_ties():
    scale = f32(np.random.default_rng(0).uniform(0.01, 10, 4096))
    x = (np.arange(-128, 127, dtype=f32) + f32(0.5)) * scale[:, None]
    arguments = ("int8", x, scale, np.zeros_like(scale), np.ones_like(x))
    y, their_y = ours(*arguments)[0], theirs(*arguments, per_channel=True)[0]
    assert_equal(y, np.rint(x / scale[:, None]) * scale[:, None])
    assert_equal(their_y, np.rint(x * (1 / scale[:, None])) * scale[:, None])
    print(f"\nAt half steps, {np.sum(y != their_y)} of {x.size} values differ")
    assert np.any(y != their_y)


@both_kinds
@pytest.mark.parametrize("x", [7, 7.4, 7.5, 7.6, -8, -8.5, -8.6, 20])
def test_the_bounds_are_the_same(x, per_channel):
    arguments = ("int4", *one_element(x, 1, 0))
    for actual, expected in zip(ours(*arguments), theirs(*arguments, per_channel), strict=True):
        assert_close(actual, expected, atol=1e-6)


# Each result is the value, dx, ds and dz.
@pytest.mark.parametrize(
    ("x", "scale", "offset", "here", "per_tensor", "per_channel"),
    [
        (45.5, 7, 0, [42, 1, -0.5, 0], [49, 1, 0.5, 0], [49, 1, 0.5, 0]),
        (0.5, 1, 3, [0, 1, -0.5, 0], [0, 1, 0.5, 0], [0, 1, 0.5, 0]),
        (4.5, 1, 3, [4, 1, -0.5, 0], [4, 0, 4, -1], [4, 0, 4, -1]),
        (20, 1, 2.5, [5, 0, 5, -1], [5, 0, 4, -1], [5, 0, 5, -1]),
        (8, 1, -1, [8, 1, 0, 0], [8, 0, 7, -1], [8, 1, 0, 0]),
    ],
    ids=["reciprocal", "odd_offset", "odd_offset_at_the_bound", "offset_tie", "negative_offset"],
)
def test_known_differences(x, scale, offset, here, per_tensor, per_channel):
    arguments = ("int4", *one_element(x, scale, offset))
    results = ours(*arguments), theirs(*arguments, False), theirs(*arguments, True)
    for result, expected in zip(results, (here, per_tensor, per_channel), strict=True):
        assert_close([array.item() for array in result], expected, atol=1e-6)


@both_kinds
def test_pytorch_loses_nan(per_channel):
    arguments = ("int4", *one_element(np.nan, 1, 0))
    assert np.isnan(ours(*arguments)[0])
    assert np.isfinite(theirs(*arguments, per_channel)[0])


@both_kinds
def test_grad_factor_multiplies_ds_and_dz(per_channel):
    arguments = ("int4", *one_element(20, 1, 0))
    *_, ds, dz = ours(*arguments)
    assert_equal(theirs(*arguments, per_channel, grad_factor=0.25)[2:], [ds / 4, dz / 4])
