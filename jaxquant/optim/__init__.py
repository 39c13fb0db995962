"""Optax optimizers whose state takes 8 or 4 bits for each element."""

from jaxquant.optim._adam import adam, adamw
from jaxquant.optim._any_state import QuantizedState, quantize_state

__all__ = ["QuantizedState", "adam", "adamw", "quantize_state"]

# Pickles and reprs then use the public name, which stays when a private file moves.
for _name in __all__:
    globals()[_name].__module__ = __name__
