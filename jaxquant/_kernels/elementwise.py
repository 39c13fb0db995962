from typing import Any


def why_not(*_: Any) -> str:
    return "there is no kernel for it"


forward = backward = dequantize = dequantize_backward = why_not
