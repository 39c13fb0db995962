"""The packages that only the importers need."""

import importlib
from typing import Any


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.replace("_", "-")
        raise ImportError(
            f"{purpose} needs the package {package}, which cannot be imported ({error}). Run "
            f'`pip install {package}`, or install jaxquant with its extra: "jaxquant[interop]".'
        ) from error
