"""`QTensor`, which adds `@` and `at` to its base class, and the ways to build one from codes."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jax.typing import DTypeLike

from jaxquant._core import blocks, checks, codec, exact
from jaxquant._core.formats import Format, FormatName
from jaxquant._core.scheme import SCALE_DTYPES, Scheme, as_scheme, format_of
from jaxquant._core.types import AnyArray, ArrayInput, PyTree
from jaxquant._ops.products import OperandLike, matmul
from jaxquant._ops.updates import At
from jaxquant._tensor import indexing, reshaping
from jaxquant._tensor import input_transform as transforms
from jaxquant._tensor.base import BaseQTensor, parts_of, with_transform
from jaxquant._tensor.input_transform import InputTransform
from jaxquant._tensor.layout import Layout
from jaxquant._tensor.levels import Levels
from jaxquant._tensor.parts import Parts, assemble


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=("packed", "scale", "offset", "tensor_scale", "input_transform", "_record"),
    meta_fields=("dtype", "_layout", "_why"),
    drop_fields=("_name",),
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QTensor(BaseQTensor):
    """Codes with their scales and offsets, as a pytree. An element is `scale * (code - offset)`.

    Make one with `quantize` or `QTensor.from_codes`. The constructor is for JAX, which rebuilds
    pytrees around tracers, specs and None, so it checks nothing. Every operation checks instead.

    Attributes:
        packed: The codes as they are stored. Read them with `unpack`.
        scale: An array of the tensor's rank, with one entry for each block.
        offset: An array shaped like `scale`, or None if the tensor is symmetric.
        tensor_scale: A float32 factor on float8_e4m3fn scales, or None.
        dtype: The dtype that the tensor dequantizes to.
        input_transform: The `InputTransform` in whose basis the codes are, or None.

    >>> q = jq.quantize(jnp.ones((256, 8)), jq.Scheme("int4", (128, 1)))
    >>> q.shape, q.scale.shape, q.nbytes, q.T.shape
    ((256, 8), (2, 8), 1088, (8, 256))
    >>> q
    QTensor(float32[256, 8], int4, block=(128, 1), 1,088 bytes, 4.25 bits each)
    """

    @classmethod
    def from_codes(
        cls,
        codes: ArrayInput,
        scale: ArrayInput,
        offset: ArrayInput | None = None,
        *,
        scheme: Scheme | FormatName,
        dtype: DTypeLike = jnp.float32,
        tensor_scale: ArrayInput | None = None,
        differentiable: bool = False,
        input_transform: InputTransform | None = None,
    ) -> "QTensor":
        """Build a tensor from codes that already exist. Nothing is rounded.

        Args:
            codes: One code for each element, in the form that `unpack` gives.
            scale: Finite numbers that broadcast to one for each block. They may be zero or
                negative, and they keep their dtype.
            offset: Finite numbers that broadcast to one for each block.
            scheme: A Scheme or a format's name, which says what the codes and blocks are.
            dtype: The dtype that the tensor dequantizes to.
            tensor_scale: A factor on every scale.
            differentiable: Hold the codes as floats, as `quantize` describes. Float codes are
                then taken as they are.
            input_transform: The transform in whose basis the codes are.

        Returns:
            A QTensor with the shape of `codes`.

        >>> jq.dequantize(jq.QTensor.from_codes([1, -2], 0.5, scheme="int4")).tolist()
        [0.5, -1.0]
        """
        parts = _adopt(as_scheme(scheme), codes, scale, offset, tensor_scale, differentiable)
        return with_transform(from_parts(parts, checks.as_float_dtype(dtype)), input_transform)

    @property
    def at(self) -> At["QTensor"]:
        """`q.at[index].set(update)` gives a copy in which `update` has replaced whole blocks.

        The index and the keywords of `set` are JAX's, so an index out of range writes nothing. A
        float `update` is quantized, and a QTensor keeps its codes. As in JAX, the indices must not
        repeat if the result is to be the same on every device.

        >>> q = jq.zeros((2, 3), jq.Scheme("int8", (None,)))
        >>> jq.dequantize(q.at[1].set(jnp.array([1.2, 2.0, 127.0]))).tolist()
        [[0.0, 0.0, 0.0], [1.0, 2.0, 127.0]]
        """
        return At(self)

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise TypeError(
            "A QTensor is immutable. Use q = q.at[index].set(update), and for a Flax variable that "
            "holds one, variable.set_value(q)."
        )

    def __matmul__(self, other: OperandLike) -> jax.Array:
        return matmul(self, other)

    def __rmatmul__(self, other: OperandLike) -> jax.Array:
        return matmul(other, self)


def _computed(compute: Callable[["TwoLevelQTensor"], PyTree]) -> Any:
    """The default of a field that is not stored, and is computed whenever it is read."""
    return property(compute)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=("packed", "levels", "input_transform", "_record"),
    meta_fields=("dtype", "_layout", "_why"),
    drop_fields=("_name",),
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TwoLevelQTensor(QTensor):
    """A QTensor that stores `levels`, from which its float32 `scale` and `offset` are computed."""

    scale: jax.Array = dataclasses.field(
        init=False, default=_computed(lambda q: q._parameters()[0])
    )
    offset: jax.Array | None = dataclasses.field(
        init=False, default=_computed(lambda q: q._parameters()[1])
    )
    tensor_scale: None = dataclasses.field(init=False, default=None)
    levels: Levels = dataclasses.field(kw_only=True)

    def transpose(self, *axes: int | Sequence[int] | None) -> "TwoLevelQTensor":
        return _rearranged(operator.methodcaller("transpose", *map(_lasting, axes)), self)

    def reshape(self, *shape: int | Sequence[int]) -> "TwoLevelQTensor":
        return _rearranged(operator.methodcaller("reshape", *map(_lasting, shape)), self)

    def __getitem__(self, key: indexing.Key) -> "TwoLevelQTensor":
        return _rearranged(operator.itemgetter(key), self)

    def partition_specs(
        self, spec: PartitionSpec, mesh: Mesh | AbstractMesh | None = None
    ) -> "TwoLevelQTensor":
        specs = super().partition_specs(spec, mesh)
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), self)
        of_factors = _of_super_blocks(shapes).partition_specs(spec, mesh)
        levels = Levels(
            *specs.levels.steps, of_factors.scale, of_factors.offset, self.levels.ratios
        )
        return dataclasses.replace(specs, levels=levels)

    def _parameters(self) -> tuple[jax.Array, jax.Array | None]:
        if isinstance(self.levels.scale_steps, jax.ShapeDtypeStruct):
            return jax.eval_shape(Levels.in_one_level, self.levels)
        self.levels.check(self.levels.scale_steps.shape)
        return self.levels.in_one_level()

    def _in_one_level(self) -> Any:
        return _with_parameters(self, *self._parameters())


type Operand = jax.Array | QTensor


def _lasting[T](argument: T) -> T | tuple[int, ...]:
    return tuple(argument) if isinstance(argument, Iterator) else argument


def _with_parameters(q: QTensor, scale: jax.Array, offset: jax.Array | None) -> QTensor:
    """A plain QTensor of the codes of `q`, with two arrays that have an entry for each block."""
    arrays = q.packed, scale, offset, None
    return QTensor(*arrays, q.dtype, q._layout, q._name, q.input_transform, _why=q._why)


def _of_super_blocks(q: TwoLevelQTensor) -> QTensor:
    """The codes of `q` in blocks that are its super-blocks, with its factors as their scales."""
    sizes = zip(q._layout.block(q.ndim), q.levels.ratio_by_axis, strict=True)
    layout = q._layout.with_block(tuple(size and size * ratio for size, ratio in sizes), q.shape)
    return QTensor(q.packed, *q.levels.factors, None, q.dtype, layout)


def _rearranged(operation: Callable[..., QTensor], *qs: TwoLevelQTensor) -> TwoLevelQTensor:
    """Apply a shape operation to each level. If it cuts super-blocks, each block gets factors."""
    for q in qs:
        q.levels.check(q.levels.scale_steps.shape)
    fine = operation(*(_with_parameters(q, *q.levels.steps) for q in qs))
    try:
        coarse = operation(*map(_of_super_blocks, qs))
        ratios = _ratios(fine, coarse)
    except ValueError:
        coarse, ratios = (
            operation(*(_with_parameters(q, *q.levels.spread().factors) for q in qs)),
            (),
        )
    levels = Levels(fine.scale, fine.offset, coarse.scale, coarse.offset, ratios)
    fields = fine.dtype, fine._layout, fine._name, fine.input_transform
    return TwoLevelQTensor(fine.packed, *fields, levels=levels)


def _ratios(fine: QTensor, coarse: QTensor) -> tuple[int, ...]:
    """Count the blocks of `fine` in one of `coarse` along each axis, or raise if that varies."""
    sizes = (q._layout.block(q.ndim) for q in (fine, coarse))
    ratios = []
    for count, supers, size, super_size in zip(
        fine.scale.shape, coarse.scale.shape, *sizes, strict=True
    ):
        ratio = max(count // supers, 1) if supers else 1
        if count != ratio * supers or (supers > 1 and super_size != ratio * (size or 0)):
            raise ValueError("The super-blocks are not whole.")
        ratios.append(ratio)
    return tuple(ratios)


def from_parts(parts: Parts, dtype: np.dtype, transform: InputTransform | None = None) -> QTensor:
    """The QTensor that holds `parts` and dequantizes to `dtype`."""
    if parts.levels is not None:
        return TwoLevelQTensor(
            parts.packed, dtype, parts.layout, None, transform, levels=parts.levels
        )
    arrays = parts.packed, parts.scale, parts.offset, parts.tensor_scale
    return QTensor(*arrays, dtype, parts.layout, input_transform=transform)


def concatenate(qs: Sequence[QTensor], axis: int = 0) -> QTensor:
    """Join quantized tensors along an axis, keeping every code and scale.

    Args:
        qs: QTensors that agree in format, in scale dtype, and in the lengths and blocks of their
            other axes. All but the last must end with a whole block.
        axis: The axis along which they are joined.

    Returns:
        A QTensor whose length along `axis` is the sum of their lengths.

    >>> rows = [jq.quantize(jnp.full((2, 4), value), "int8") for value in (1.0, 100.0)]
    >>> jq.dequantize(jq.concatenate(rows, 0))[:, 0].tolist()
    [1.0, 1.0, 100.0, 100.0]
    """
    qs = list(qs)
    if not qs:
        raise ValueError("concatenate needs at least one QTensor.")
    for q in qs:
        if not isinstance(q, QTensor):
            raise TypeError(f"concatenate takes QTensors, got {type(q).__name__}. Quantize it.")
    axis = checks.axis_index(axis, min(q.ndim for q in qs))
    factored = [q for q in qs if isinstance(q, TwoLevelQTensor)]
    kinds = {tuple(leaf.dtype for leaf in jax.tree.leaves(q.levels)) for q in factored}
    if len(factored) == len(qs) and len(kinds) == 1:
        return _rearranged(lambda *each: concatenate(each, axis), *factored)
    parts = reshaping.concatenate([parts_of(q) for q in qs], axis)
    transform = transforms.concatenate([q.input_transform for q in qs], [q.shape for q in qs], axis)
    joined = from_parts(parts, jnp.result_type(*(q.dtype for q in qs)), transform)
    # An imported weight carries a recipe, which has to stay with its codes.
    carry_over = next((q._carried_over for q in qs if hasattr(q, "_carried_over")), None)
    return joined if carry_over is None else carry_over(joined, qs, axis)


def _adopt(
    scheme: Scheme, codes: object, scale: object, offset: object, tensor_scale: object, held: bool
) -> Parts:
    """Check the arguments of `QTensor.from_codes`, and store them as a tensor's arrays."""
    fmt = format_of(scheme)
    codes = checks.as_real_array("codes", codes)
    grid = blocks.grid(codes.shape, blocks.per_axis(scheme.block, codes.shape))

    scale = _finite("scale", checks.as_per_block("scale", scale, grid))
    if scale.dtype.name not in SCALE_DTYPES:
        scale = scale.astype(np.float32)
    if offset is not None:
        offset = _compact(offset, _finite("offset", checks.as_offset(offset, grid, fmt)), fmt)
    elif not scheme.symmetric:
        offset = np.zeros(grid, fmt.code_dtype)
    if tensor_scale is not None:
        tensor_scale = checks.as_per_block("tensor_scale", tensor_scale, grid)
        tensor_scale = _finite("tensor_scale", tensor_scale).astype(np.float32)
    scheme = dataclasses.replace(scheme, scale_dtype=scale.dtype)
    if not held:
        codes = _raw_codes(codes, fmt)
    elif jnp.issubdtype(codes.dtype, jnp.floating):
        codes = _finite("codes", codes) if not fmt.has_nan else codes
        codes = codes.astype(exact.working_dtype(codes.dtype))
    else:
        codes = codec.decode(jnp.asarray(_raw_codes(codes, fmt)), fmt)
    if held:
        scale, offset = jax.tree.map(exact.at_least_float32, (scale, offset))
    return _assemble(Layout.of(scheme, codes.shape, held=held), codes, scale, offset, tensor_scale)


def _finite(name: str, array: AnyArray) -> AnyArray:
    checks.require(name, array, np.isfinite, "must be finite. Check where it came from")
    return array


def _compact(given: object, offset: AnyArray, fmt: Format) -> AnyArray:
    """Offsets in the dtype of the codes, if they were given as integers and are known to fit."""
    if not checks.is_concrete(offset) or np.asarray(given).dtype.kind not in "iu":
        return offset
    values = np.asarray(offset).astype(np.int64)
    narrowed = values.astype(fmt.code_dtype)
    return narrowed if np.array_equal(narrowed, values) else values.astype(np.float32)


def _raw_codes(codes: AnyArray, fmt: Format) -> AnyArray:
    """Check that `codes` belong to the format, and turn a float format's values into its bits."""
    if fmt.kind != "float":
        lo, hi = (fmt.lo, fmt.hi) if fmt.kind == "integer" else (0, len(fmt.table) - 1)
        checks.require(
            "codes",
            codes,
            lambda c: (c >= lo) & (c <= hi) & (c == np.rint(c)),
            f"{fmt.name} codes are whole numbers from {lo} to {hi}. Use a format that holds them",
        )
        return codes.astype(fmt.code_dtype)

    checks.require(
        "codes",
        codes,
        lambda c: np.isin(c, codec.float_values(fmt)) | (np.isnan(c) & fmt.has_nan),
        f"that is not a value of {fmt.name}. Pass the values, not their bits, or use jq.quantize",
    )
    wide = jnp.asarray(codes).astype(jnp.float32)
    raw = codec.encode(wide, fmt)
    if fmt.has_inf:
        raw = jnp.where(jnp.isinf(wide), raw & 0x80 | codec.infinity_code(fmt), raw)
    return raw


@functools.partial(jax.jit, static_argnums=0)
def _assemble(layout: Layout, codes: jax.Array, *parameters: PyTree) -> Parts:
    return assemble(layout, layout.store(codes), *parameters)
