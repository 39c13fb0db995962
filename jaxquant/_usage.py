"""The notes that operations leave while `explain` traces a function."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxquant._scheme import Scheme

# Texts that mark codes in the jaxpr: at the use with some index, and as a layer's input.
USE, INPUT = "jaxquant use ", "jaxquant input"


@dataclasses.dataclass(frozen=True)
class Use:
    """One use of a quantized weight.

    Attributes:
        name: the weight's path in the arguments.
        shape: its shape at the point of use.
        scheme: its scheme.
        path: "pallas", "interpret" or "xla" for a product; else "lookup", "dequantize", "unpack"
            or "unused".
        reason: the kernel that runs, or why none does.
        is_weight: False for what a layer quantizes on its way to a product with a weight.
    """

    name: str
    shape: tuple[int, ...]
    scheme: Scheme
    path: str
    reason: str
    is_weight: bool = True


_uses: contextvars.ContextVar[list[Use] | None] = contextvars.ContextVar("uses", default=None)
_name: contextvars.ContextVar[str | None] = contextvars.ContextVar("name", default=None)
# Part of jit's cache key, so that a function that was traced before is traced, and seen, again.
_recording = jax.make_user_context(False)


@contextlib.contextmanager
def recording() -> Iterator[list[Use]]:
    uses: list[Use] = []
    token = _uses.set(uses)
    try:
        with _recording(object()):
            yield uses
    finally:
        _uses.reset(token)


@contextlib.contextmanager
def named(name: str) -> Iterator[None]:
    """Attribute the errors, warnings and uses in this block to the parameter `name`."""
    token = _name.set(name)
    try:
        yield
    except (TypeError, ValueError) as error:
        if type(error) not in (TypeError, ValueError):
            raise  # JAX's own subclasses cannot be rebuilt from a message.
        raise type(error)(f"{name}: {error}").with_traceback(error.__traceback__) from None
    finally:
        _name.reset(token)


def name_of(q: Any) -> str | None:
    return _name.get() or q._name


def is_recording() -> bool:
    return _uses.get() is not None


def as_input[Q: Any](q: Q) -> Q:
    """The QTensor `q`, marked as no weight."""
    return dataclasses.replace(q, packed=checkpoint_name(q.packed, INPUT)) if is_recording() else q


def record(q: Any, path: str, reason: str) -> None:
    """Note a use of the QTensor `q`."""
    if (uses := _uses.get()) is not None:
        # This is only ever traced. As an effect, it is not pruned as dead code under grad.
        jax.debug.print(f"{USE}{len(uses)} {{}}", q.packed)
        uses.append(Use(name_of(q) or "(unnamed)", q.shape, q.scheme, path, reason))
