"""Dispatch, `explain` and the manual all follow the registry."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import testing
from jaxquant._backends import registry
from jaxquant._backends.gpu import device
from jaxquant._backends.kernel import ProductKernel
from jaxquant._backends.xla import products as xla
from jaxquant._core import formats
from tests.backends.modes import as_on, needs_interpreter

X = jnp.ones((2, 64), jnp.bfloat16)
A100 = device.CARDS[0]
KERNELS = [
    *registry.PRODUCTS,
    *registry.RAGGED,
    registry.ROUNDING,
    registry.ATTENTION,
    registry.WRITING,
]


def explained(q, x=X):
    [use] = [use for use in jq.explain(lambda q, x: x @ q, q, x) if use.is_weight]
    return use.path, use.reason


def negated_product(product, interpret):
    """A stand-in for a kernel's body, whose result cannot be taken for that of another path."""
    return -xla.product(product.x, product.weight, product.axes, None, product.dtype)


SIXTEEN_BIT = ProductKernel(
    name="16-bit kernel",
    generations=(8,),
    formats=("int16",),
    activations=("bfloat16",),
    rules="N is even",
    suits=lambda product: product.weight.layout.format.bits == 16,
    why_not=lambda product: "N is odd" if product.weight.shape[1] % 2 else None,
    multiply=negated_product,
)


@pytest.fixture
def with_new_kernel(monkeypatch):
    monkeypatch.setattr(registry, "PRODUCTS", (SIXTEEN_BIT, *registry.PRODUCTS))


def sixteen_bit(n):
    return jq.quantize(jnp.ones((64, n), X.dtype), jq.Scheme("int16", (None, 1)))


def test_one_entry_is_enough_for_explain(with_new_kernel):
    with as_on(A100):
        assert explained(sixteen_bit(8)) == ("pallas", "16-bit kernel")
        assert explained(sixteen_bit(7)) == ("xla", "N is odd")
        assert "of bfloat16, not float16" in explained(sixteen_bit(8), X.astype(jnp.float16))[1]
    with as_on(device.H100):
        assert explained(sixteen_bit(8))[0] == "xla"


@needs_interpreter
def test_one_entry_is_enough_for_dispatch(with_new_kernel):
    q = sixteen_bit(8)
    with as_on(A100):
        y = jq.matmul(X, q, implementation="interpret")
    testing.assert_product(y, np.full((2, 8), -64.0))


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_new_format_is_not_taken_for_its_width(kernel):
    new = dataclasses.replace(formats.lookup("float4_e2m1fn"), name="float4_e3m0")
    assert "not float4_e3m0" in kernel.why_not_format(new)
    assert not any(kernel.why_not_format(formats.lookup(name)) for name in kernel.formats)


def test_a_card_without_the_kernel_says_so():
    x, q = (jq.quantize(a, "int8") for a in (X, jnp.ones((64, 8))))
    with as_on(A100), pytest.raises(ValueError, match=r"capability 9\.x, which the A100 lacks"):
        jax.eval_shape(lambda x, q: jq.matmul(x, q, implementation="pallas"), x, q)


def test_the_manual_has_the_table_of_kernels():
    def row(kernel):
        activations = ", ".join(getattr(kernel, "activations", ()))
        cells = kernel.name, kernel.cards, kernel.format_list, activations, kernel.rules
        return f"| {' | '.join(cells)} |"

    table = "\n".join(map(row, KERNELS))
    page = Path(__file__).parents[2] / "docs" / "kernels.md"
    assert table in page.read_text(), f"The table in docs/kernels.md should read:\n{table}"
