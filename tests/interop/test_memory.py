import sys

import pytest

from benchmarks import float_imports
from benchmarks.imports import measure


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["Q4_0", "gptq"])
def test_an_import_needs_little_more_than_the_files_size(kind):
    size, cost = measure(kind, 4e8)
    assert size <= 1.01 * cost.result <= 1.1 * cost.peak
    assert cost.peak <= 1.3 * size


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_quantizing_an_import_never_holds_the_floats(tmp_path):
    float_imports.write(tmp_path, 0.8)
    cost = float_imports.measure(tmp_path, "w8a16")
    assert 0.4e9 < cost.result < cost.host < cost.result + 0.6e9
