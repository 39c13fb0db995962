import sys

import pytest

from benchmarks.imports import measure


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["Q4_0", "gptq"])
def test_an_import_needs_little_more_than_the_files_size(kind):
    size, cost = measure(kind, 4e8)
    assert size <= 1.01 * cost.result <= 1.1 * cost.peak
    assert cost.peak <= 1.3 * size
