"""The notes that operations leave while `explain` traces a function."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import jax

from jaxquant._qtensor import QTensor
from jaxquant._scheme import Scheme


@dataclasses.dataclass(frozen=True)
class Use:
    """One use of a quantized weight.

    Attributes:
        name: the weight's path in the arguments.
        shape: its shape at the point of use.
        scheme: its scheme.
        path: "pallas", "interpret" or "xla" for a product; else "lookup", "dequantize" or "unused".
        reason: the kernel that runs, or why none does.
    """

    name: str
    shape: tuple[int, ...]
    scheme: Scheme
    path: str
    reason: str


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


def name_of(q: QTensor) -> str | None:
    return q._label or _name.get()


def is_recording() -> bool:
    return _uses.get() is not None


def record(q: QTensor, path: str, reason: str) -> None:
    if (uses := _uses.get()) is not None:
        uses.append(Use(name_of(q) or "(unnamed)", q.shape, q.scheme, path, reason))
