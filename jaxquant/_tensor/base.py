"""All of a quantized tensor that needs no product: its arrays and its shape operations.

`jq.QTensor` is the only subclass. It lives in `_ops/qtensor.py`, above the products, because its
`@` calls them. The products and all that they import know a quantized tensor as `BaseQTensor`.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jax.typing import DTypeLike

from jaxquant._core import blocks, checks, codec, usage
from jaxquant._core.scheme import Scheme, format_of
from jaxquant._core.types import PyTree, Shape
from jaxquant._tensor import indexing, reshaping
from jaxquant._tensor import input_transform as transforms
from jaxquant._tensor.input_transform import InputTransform
from jaxquant._tensor.layout import Layout, why_not_split
from jaxquant._tensor.levels import Levels
from jaxquant._tensor.parts import Parts


def treescope_line(value: object, path: str | None, subtree_renderer: object) -> object:
    """Make `nnx.display` show the value's repr, and not each private field of its dataclass."""
    from treescope import rendering_parts

    return rendering_parts.text(repr(value))


@dataclasses.dataclass(frozen=True)
class _Why:
    """Notes that survive transformations, and that never make two pytrees differ.

    Attributes:
        text: why the library chose this weight's scheme, if it did.
        is_written: whether the tensor is one that gets written, as a cache does, and so no weight.
    """

    text: str = dataclasses.field(default="", compare=False)
    is_written: bool = dataclasses.field(default=False, compare=False)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BaseQTensor:
    """The fields and shape operations of `jq.QTensor`, whose docstring describes the fields."""

    packed: jax.Array
    scale: jax.Array
    offset: jax.Array | None
    tensor_scale: jax.Array | None
    dtype: np.dtype
    _layout: Layout
    _name: str | None = None  # Errors name the variable that the tensor was just read from.
    input_transform: InputTransform | None = None
    # This node has no leaves, and its one key spells the layout. Orbax drops static fields but
    # checks keys, so it refuses to restore codes into another scheme.
    _record: dict[str, None] | None = None
    _why: _Why = _Why()

    def __post_init__(self) -> None:
        rotation = getattr(self.input_transform, "rotation", None)
        key = self._layout.meaning + (f" rotation {rotation}" if rotation else "")
        if not isinstance(self._record, dict) or key not in self._record:
            vars(self)["_record"] = {key: None}

    __array_ufunc__ = None  # This makes `numpy_array @ q` ask `__rmatmul__`.

    @property
    def scheme(self) -> Scheme:
        """The scheme, with its block in this tensor's own axis order.

        >>> jq.quantize(jnp.ones((64, 8)), jq.Scheme("int4", (32, 1))).T.scheme.block
        (1, 32)
        """
        scheme = self._layout.scheme
        if hasattr(self.packed, "shape") and len(scheme.block or ()) > self.ndim:
            return dataclasses.replace(scheme, block=self._layout.block(len(self.shape)))
        return scheme

    @property
    def shape(self) -> Shape:
        """The logical shape, however the codes are stored.

        >>> jq.quantize(jnp.ones((64, 8)), "int4").shape
        (64, 8)
        """
        return self._layout.shape(self.packed.shape)

    @property
    def ndim(self) -> int:
        """The number of axes.

        >>> jq.quantize(jnp.ones((64, 8)), "int4").ndim
        2
        """
        return len(self.packed.shape)

    @property
    def size(self) -> int:
        """The number of elements.

        >>> jq.quantize(jnp.ones((64, 8)), "int4").size
        512
        """
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the codes, scales, offsets and any input transform take together.

        >>> jq.quantize(jnp.ones((64, 8)), "int4").nbytes
        260
        """
        return bytes_of(self)

    def unpack(self) -> jax.Array:
        """The codes as an array of `shape`: integers, or for a float format its float32 values.

        >>> jq.quantize([-2.0, 0.8, 14.0], "int4").unpack().tolist()
        [-1, 0, 7]
        """
        usage.record(self, "unpack", "its codes are read")
        return _unpack(parts_of(self))

    def astype(self, dtype: DTypeLike) -> Self:
        """A QTensor with the same codes and scales that dequantizes to the float dtype `dtype`.

        >>> jq.dequantize(jq.quantize([0.4, 7.0], "int4").astype(jnp.bfloat16)).dtype
        dtype(bfloat16)
        """
        return dataclasses.replace(self, dtype=checks.as_float_dtype(dtype))

    @property
    def T(self) -> Self:
        """The tensor with its axes reversed.

        >>> jq.quantize(jnp.ones((64, 8)), "int4").T.shape
        (8, 64)
        """
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int] | None) -> Self:
        """A QTensor whose axes are in the order `axes`, or reversed. A matrix's codes do not move.

        >>> jq.quantize(jnp.ones((2, 64, 8)), "int4").transpose(0, 2, 1).shape
        (2, 8, 64)
        """
        reverses = not axes or (len(axes) == 1 and axes[0] is None)
        given = reversed(range(self.ndim)) if reverses else _integers(axes)
        order = tuple(checks.axis_index(axis, self.ndim) for axis in given)
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"axes {order} must name each axis of shape {self.shape} once.")
        return self._with(reshaping.transpose(parts_of(self), order), transforms.transpose, order)

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """A QTensor of `shape`. It raises if elements that share a scale would not form a block.

        >>> q = jq.quantize(jnp.ones((64, 8)), jq.Scheme("int4", (32, 1)))
        >>> q.scale.shape, q.reshape(64, 2, 4).scale.shape
        ((2, 8), (2, 2, 4))
        """
        given = _integers(shape)
        sizes = list(given)
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
            sizes[sizes.index(-1)] = self.size // known
        if math.prod(sizes) != self.size or min(sizes, default=0) < 0:
            raise ValueError(f"Cannot reshape a tensor of shape {self.shape} to {given}.")
        if tuple(sizes) == self.shape:
            return self
        parts = _reshape(parts_of(self), tuple(sizes))
        return self._with(parts, transforms.reshape, self.shape, parts.shape)

    def __getitem__(self, key: indexing.Key) -> Self:
        """Index as NumPy does, or raise if a slice cuts across blocks."""
        if key is ...:
            return self
        return self._with(indexing.index(parts_of(self), key), transforms.index, self.shape, key)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("A 0-d QTensor has no length.")
        return self.shape[0]

    def partition_specs(self, spec: PartitionSpec, mesh: Mesh | AbstractMesh | None = None) -> Self:
        """Turn `spec`, for the logical shape, into a QTensor that holds a spec in each leaf.

        Given the `mesh`, scales stay whole along an axis whose shards would cut their blocks, and
        shards that would cut packed codes apart are refused.

        >>> q = jq.quantize(jnp.ones((256, 8)), jq.Scheme("int4", (None, 1)))
        >>> specs = q.partition_specs(jax.P("k", "n"))
        >>> specs.packed, specs.scale
        (P('n', 'k'), P(None, 'n'))
        """
        shape, layout, transform = self.shape, self._layout, self.input_transform
        if len(spec) > self.ndim:
            raise ValueError(f"{spec} names more axes than a tensor of shape {shape} has.")
        names, cut_axes = (*spec, *[None] * (self.ndim - len(spec))), []
        for axis, name in enumerate(names):
            if mesh is None or name is None:
                continue
            pieces = math.prod(mesh.shape[n] for n in (name if type(name) is tuple else [name]))
            if reason := why_not_split(shape, layout, axis, pieces):
                raise ValueError(f"Cannot shard by {spec}: {reason}. Split another axis.")
            cut_axes += [axis] * layout.cuts_blocks(shape, axis, pieces)

        def specs_for(tree: PyTree, whole: Sequence[int]) -> PyTree:
            def name_of(axis: int, length: int) -> str | None:
                return None if length == 1 or axis in whole else names[axis]

            return jax.tree.map(lambda a: jax.P(*map(name_of, range(a.ndim), a.shape)), tree)

        if transform is not None:
            axes = transforms.axes_of(transform, self.ndim)
            if transform.rotation and any(names[axis] for axis in axes[1:]):
                raise ValueError(
                    f"Cannot shard by {spec}: the input transform rotates axes {axes} as one, of "
                    "which only the first can be split."
                )
            permutation = specs_for(transform.permutation, axes)
            transform = dataclasses.replace(specs_for(transform, ()), permutation=permutation)
        packed = PartitionSpec(*(names[axis] for axis in layout.order(self.ndim)))
        specs = specs_for(self, cut_axes)
        return dataclasses.replace(specs, packed=packed, input_transform=transform)

    def _in_one_level(self) -> Self:
        """The tensor in a form whose `scale` and `offset` can be replaced."""
        return self

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        message = (
            "A QTensor does not turn into an array by itself, because that would hide its cost. "
            "Use @, jq.matmul, jq.einsum or jq.dot_general on it, or call jq.dequantize."
        )
        if self._name is not None:
            message = (
                f"{self._name} is quantized, and the model uses it as an array. {message} To keep "
                f"it float, put the rule {self._name!r}: None first."
            )
        raise TypeError(message)

    __array__ = __neg__ = __abs__ = __pow__ = __rpow__ = __truediv__ = __rtruediv__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = sum = mean = max = min = _refuse

    def __repr__(self) -> str:
        scheme = self._layout.scheme
        kind = format_of(scheme).name + " held as floats" * self._layout.held
        facts = [self._name] if self._name else []  # JAX's own errors print this.
        try:
            facts += [f"{self.dtype}{list(self.shape)}", kind, f"block={self.scheme.block}"]
            size = []
            if not any(map(jax.export.is_symbolic_dim, self.shape)):
                bits = f"{8 * self.nbytes / self.size:.2f} bits each" if self.size else "empty"
                size = [f"{self.nbytes:,} bytes", bits]
        except (AttributeError, TypeError, ValueError):  # Leaves are specs, or have lost an axis.
            packed = repr(self.packed)
            if hasattr(self.packed, "dtype") and hasattr(self.packed, "shape"):
                packed = f"{self.packed.dtype}{list(self.packed.shape)}"
            facts, size = [kind, f"block={scheme.block}"], [f"packed={packed}"]
        facts += ["affine"] * (not scheme.symmetric or self.offset is not None)
        facts += ["transformed"] * (self.input_transform is not None)
        return f"QTensor({', '.join(facts + size)})"

    __treescope_repr__ = treescope_line

    def _with(
        self, parts: Parts, move: Callable[..., InputTransform | None], *args: object
    ) -> Self:
        """The tensor of these `parts`. `move(transform, *args)` rearranges its transform."""
        transform = self.input_transform and move(self.input_transform, *args)
        arrays = parts.packed, parts.scale, parts.offset, parts.tensor_scale
        q = type(self)(*arrays, self.dtype, parts.layout, self._name, transform)
        return as_written(q) if is_written(self) else q


type BaseOperand = jax.Array | BaseQTensor


def _integers(args: Sequence[Any]) -> tuple[int, ...]:
    """The integers of a call that gave them one by one, or as one sequence."""
    is_nested = len(args) == 1 and (isinstance(args[0], Iterator) or np.ndim(args[0]))
    return tuple(map(operator.index, args[0] if is_nested else args))


_reshape = jax.jit(reshaping.reshape, static_argnums=1)


@jax.jit
def _unpack(parts: Parts) -> jax.Array:
    fmt = parts.layout.format
    return codec.decode(parts.codes(), fmt) if fmt.kind == "float" else parts.codes()


def bytes_of(tree: PyTree) -> int:
    """The bytes of a pytree's arrays, which may be traced or abstract."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def with_transform[Q: BaseQTensor](q: Q, transform: InputTransform | None) -> Q:
    """`q`, with its codes declared to be in the basis of `transform`."""
    fitted = None if transform is None else transforms.fitted(transform, q.shape)
    return dataclasses.replace(q, input_transform=fitted)


def with_why[Q: BaseQTensor](q: Q, why: str) -> Q:
    """`q`, with the reason that the library chose its scheme, or "" if the user did."""
    return q if why == q._why.text else dataclasses.replace(q, _why=_Why(why))


def as_written[Q: BaseQTensor](q: Q) -> Q:
    """`q`, noted as a tensor that gets written, which `fuse` does not take for a weight."""
    return dataclasses.replace(q, _why=_Why(is_written=True))


def is_written(node: object) -> bool:
    return isinstance(node, BaseQTensor) and node._why.is_written


def levels_of(q: BaseQTensor) -> Levels | None:
    """The tensor's two levels of scale, if it has such."""
    return getattr(q, "levels", None)


def parts_of(q: BaseQTensor, with_levels: bool = False) -> Parts:
    """The tensor's arrays, checked against each other. Its `levels` come only on request."""
    if (levels := levels_of(q)) is None:
        parts = Parts(q.packed, q.scale, q.offset, q.tensor_scale, q._layout)
    else:
        levels.check(blocks.grid(q.shape, q._layout.block(q.ndim)))
        scale, offset = levels.in_one_level()
        parts = Parts(q.packed, scale, offset, None, q._layout, levels if with_levels else None)
    parts.check()
    if q.input_transform is not None:
        transforms.check(q.input_transform, parts.shape)
    stored = q._layout.stored_dtype
    if q.packed.dtype != stored and not q._layout.held:
        raise TypeError(
            f"This QTensor's codes have dtype {q.packed.dtype}, but {q.scheme} stores {stored}. "
            "A cast through jax.tree.map does that: use QTensor.astype instead."
        )
    return jax.tree.map(jnp.asarray, parts)
