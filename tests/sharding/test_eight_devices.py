"""JAX fixes its devices when it starts, so the cases beside this file get a process of their own.

To run some of them: JAX_NUM_CPU_DEVICES=8 pytest tests/sharding/products.py -k ...
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.modes import needs_interpreter

ROOT = Path(__file__).parents[2]
CASES = [
    f"tests/sharding/{name}.py"
    for name in ("products", "tensors", "models", "kernels", "attention", "optimizers")
]
# Most of the time goes into optimizing machine code, which comes after the partitioning.
QUICK = {"XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"}


def output_of(*arguments, **environment):
    options = {"cwd": ROOT, "env": os.environ | QUICK | environment, "timeout": 1200}
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "group",
    [
        pytest.param("not (slow or interpreted)", marks=pytest.mark.slow),
        pytest.param("slow", marks=pytest.mark.slow),
        pytest.param("interpreted", marks=[pytest.mark.interpreted, needs_interpreter]),
    ],
    ids=["core", "rest", "kernels"],
)
def test_on_eight_devices(group):
    arguments = "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", group, *CASES
    assert " passed" in output_of(
        *arguments, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8", PYTEST_ADDOPTS=""
    )


@pytest.mark.slow
def test_the_example_runs_as_two_processes():
    printed = output_of("examples/sharded_mlp.py")
    assert "2 processes, 4 devices" in printed
    assert "0 all-gathers" in printed
