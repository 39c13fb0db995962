import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

# The interpreter's warpgroups wait for each other on XLA's threads, which are otherwise one a core.
os.environ.setdefault("PJRT_NPROC", str(max(16, os.cpu_count() or 0)))

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_GROUP_OF_MODE = {"lower": "slow", "interpret": "interpreted"}
# The group `-m smoke`: one test from each of these files, which between them touch every folder.
SMOKE = {
    "backends/test_registry.py": "test_a_card_without_the_kernel_says_so",
    "backends/test_weight_only.py": "test_vmap_folds_activations_into_one_call",
    "core/test_scheme.py": "test_defaults",
    "examples/test_llama_files.py": "test_chat_template",
    "files/test_format.py": "test_a_file_of_version_1_opens_whole",
    "files/test_checkpoint.py": "test_the_keys_that_standard_checkpoints_hold_never_change",
    "interop/test_gguf.py": "test_a_file_that_llama_cpp_quantized",
    "interop/test_huggingface.py": "test_schemes_and_other_tensors",
    "layer/test_defaults.py": "test_a_router_sends_every_token_where_it_did",
    "methods/test_search.py": "test_quantized_activations_get_whole_offsets",
    "model/test_explain.py": "test_each_weight_has_its_name_path_and_reason",
    "model/test_fuse.py": "test_a_while_loop_takes_weights_also_with_an_end_for_each_example",
    "nnx/test_activations.py": "test_a_running_range_is_carried_into_the_converted_layer",
    "ops/test_products.py": "test_imported_scales_and_offsets",
    "optim/test_adam.py": "test_it_follows_optax_with_every_argument",
    "pytree/test_partition.py": "test_optax_trains_around_a_frozen_weight",
    "report/test_report.py": "test_masked_logits_do_not_count",
    "tensor/test_calibration.py": "test_absmean_gives_ternary_weights",
    "test_linen.py": "test_a_method_that_needs_data_is_refused",
    "testing/test_oracle_gradients.py": "test_fake_quantize_keeps_nan_and_saturates_infinities",
    "tracing/test_replay.py": "test_a_replay_can_tap_and_replace_each_product",
}


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail, not skip, the GPU tests without a Hopper"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the smoke tests, and move the kernels' slow modes out of the default group."""
    for item in items:
        if SMOKE.get(item.path.relative_to(Path(__file__).parent).as_posix()) == item.originalname:
            item.add_marker("smoke")
        mode = item.callspec.params.get("mode") if hasattr(item, "callspec") else None
        if item.path.parent.name == "backends" and mode in _GROUP_OF_MODE:
            item.add_marker(_GROUP_OF_MODE[mode])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") is None:
        return
    device = jax.devices()[0]
    if getattr(device, "compute_capability", None) != "9.0":
        stop = pytest.fail if item.config.getoption("--require-gpu") else pytest.skip
        stop(f"needs a Hopper GPU, and JAX's device is {device.device_kind}")
