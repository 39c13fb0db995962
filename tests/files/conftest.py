import pytest

import jaxquant as jq
from tests.files.models import RECIPE, Tiny


@pytest.fixture(scope="session")
def small():
    return jq.nnx.quantize_model(Tiny(), RECIPE)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"
