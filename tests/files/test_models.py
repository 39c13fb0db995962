import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jaxquant as jq
from tests.files.models import (
    RECIPE,
    TOKENS,
    Direct,
    Stack,
    Tiny,
    X,
    abstract,
    assert_identical,
    assert_same_model,
    drawn,
    linear,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on XLA")
STATIC = jq.Recipe.named("w8a8", static=True)


@pytest.mark.parametrize("like", ["abstract", "float", "quantized", "prepared"])
def test_any_like_gives_the_very_same_model(like, small, path):
    like = {
        "abstract": lambda: abstract(Tiny),
        "float": lambda: Tiny(1),
        "quantized": lambda: abstract(lambda: jq.nnx.quantize_model(Tiny(), RECIPE)),
        "prepared": lambda: abstract(lambda: jq.nnx.prepare(Tiny(), RECIPE)),
    }[like]()
    before = jax.tree.flatten(nnx.state(like))
    jq.save(path, small)
    loaded = jq.load(path, like)
    assert_same_model(loaded, small)
    np.testing.assert_array_equal(loaded(TOKENS), small(TOKENS))
    assert loaded.embed.embedding is loaded.twin.embedding
    leaves, structure = jax.tree.flatten(nnx.state(like))
    assert structure == before[1] and all(a is b for a, b in zip(leaves, before[0], strict=True))


def test_a_tie_is_stored_once_and_shows_at_each_path(small, path):
    jq.save(path, small)
    assert sum(name.endswith("embedding.codes") for name in load_file(path)) == 1
    loaded = jq.load(path)
    assert loaded["embed"]["embedding"] is loaded["twin"]["embedding"]
    assert_identical(loaded["layers"][0]["kernel"], small.layers[0].kernel[...])
    rebuilt = jq.nnx.load_weights(abstract(Tiny), loaded)
    np.testing.assert_array_equal(rebuilt(TOKENS), small(TOKENS))


def test_like_may_not_tie_what_was_saved_apart(path):
    model = Tiny()
    model.twin.embedding = nnx.Param(jnp.zeros((40, 64)))
    jq.save(path, model)
    with pytest.raises(ValueError, match="embed/embedding and twin/embedding were saved apart"):
        jq.load(path, abstract(Tiny))


def test_ties_between_models_in_a_tree_are_kept(small, path):
    def parts(model):
        return {"encoder": model.embed, "decoder": [model.twin]}

    jq.save(path, parts(small))
    loaded = jq.load(path, parts(abstract(Tiny)))
    assert loaded["encoder"].embedding is loaded["decoder"][0].embedding
    np.testing.assert_array_equal(loaded["encoder"](TOKENS), small.embed(TOKENS))


def test_a_state_goes_into_a_state_or_a_quantized_model(small, path):
    jq.save(path, nnx.state(small))
    assert_identical(jq.load(path, nnx.state(small)), nnx.state(small))
    assert_same_model(jq.load(path, small), small)
    with pytest.raises(ValueError, match=r"embed/embedding: .*recipe is not known"):
        jq.load(path, abstract(Tiny))


def test_stacked_layers(path):
    model = jq.nnx.quantize_model(Stack(), RECIPE)
    jq.save(path, model)
    assert_same_model(jq.load(path, abstract(Stack)), model)


@pytest.mark.parametrize("stage", ["prepared", "converted"])
@pytest.mark.parametrize("like", ["float", "prepared"])
def test_running_ranges_and_learned_scales(stage, like, path):
    recipe = jq.Recipe.named("w8a8", static=True, learn_scale=True)
    model = jq.nnx.prepare(linear(), recipe)
    model.dot_general.learned_scale[...] += 0.01
    model(X)
    model = jq.nnx.convert(model) if stage == "converted" else model
    jq.save(path, model)
    make = linear if like == "float" else lambda: jq.nnx.prepare(linear(), recipe)
    loaded = jq.load(path, abstract(make))
    assert_same_model(loaded, model)
    np.testing.assert_array_equal(loaded(2 * X), model(2 * X))
    assert_same_model(loaded, model)  # A prepared range has moved in both.


@pytest.mark.parametrize(
    ("saved", "like", "message"),
    [
        ("w8a8", "w8a16", "activations='int8'.*like has Recipe.'int8'."),
        ("w8a16", "w4a16", "'int8'.*'int4'"),
        (RECIPE, jq.Recipe.named("w4a16", group=16), "group=32.*group=16"),
    ],
)
@pytest.mark.parametrize("stage", [jq.nnx.prepare, jq.nnx.quantize_model])
def test_another_recipe_in_like_is_refused(saved, like, message, stage, path):
    jq.save(path, stage(linear(), saved))
    with pytest.raises(ValueError, match=f"{path.name}: kernel: .*{message}"):
        jq.load(path, abstract(lambda: stage(linear(), like)))


class Sundry(nnx.Module):
    def __init__(self, seed, scheme="int8"):
        rngs = nnx.Rngs(seed)
        mask = np.arange(3 * 64 * 4).reshape(3, 64, 4) % 2
        self.conv = nnx.Conv(64, 4, 3, mask=mask, kernel_init=drawn, rngs=rngs)
        self.fake = jq.nnx.FakeQuantize(jq.Scheme(scheme, (1,)))
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.table = nnx.data({"bare": [jnp.asarray(X + seed)]})
        self.counts = nnx.Variable({"calls": seed})
        self.fake.owner = nnx.data(self)

    def __call__(self, x):
        return self.dropout(self.fake(self.conv(x + self.table["bare"][0])))


def test_masks_random_streams_bare_arrays_cycles_and_fake_quantize(path):
    model = jq.nnx.prepare(Sundry(1), "w8a16")
    model(X)
    model = jq.nnx.convert(model)
    jq.save(path, model)
    loaded = jq.load(path, Sundry(2))
    assert_same_model(loaded, model)
    np.testing.assert_array_equal(loaded(X), model(X))
    with pytest.raises(ValueError, match=r"fake: .*'int8'.*'int4'"):
        jq.load(path, Sundry(2, "int4"))


@pytest.mark.parametrize(
    ("stage", "recipe"),
    [(jq.nnx.quantize_model, "w8a16"), (jq.nnx.quantize_model, STATIC), (jq.nnx.prepare, STATIC)],
)
def test_parameters_that_methods_multiply_by(stage, recipe, path):
    model = stage(Direct(), recipe, data=[X])
    jq.save(path, [model])
    for like in (abstract(Direct), model):
        [loaded] = jq.load(path, [like])
        assert_same_model(loaded, model)
    np.testing.assert_array_equal(loaded(X), model(X))
    with pytest.raises(ValueError, match=r"0/w: .*int8.*int4"):
        jq.load(path, [stage(Direct(), RECIPE, data=[X])])


def test_a_mask_goes_into_an_abstract_layer(path):
    def make():
        return nnx.Conv(64, 4, 3, mask=jnp.ones((3, 64, 4)), kernel_init=drawn, rngs=nnx.Rngs(0))

    jq.save(path, make())
    assert_identical(jq.load(path, abstract(make)).mask, make().mask)


def test_a_method_keeps_its_transform_its_range_and_its_name(path):
    recipe = jq.Recipe.named("w8a8", static=True, method="smoothquant", calibration=99.9)
    model = jq.nnx.quantize_model(linear(), recipe, data=[X])
    assert model.kernel[...].input_transform is not None
    for like in (abstract(linear), jq.nnx.quantize_model(linear(), STATIC, data=[2 * X])):
        jq.save(path, model)
        jq.save(path, jq.load(path, like))
        loaded = jq.load(path, abstract(linear))
        assert_same_model(loaded, model)
        np.testing.assert_array_equal(loaded(X), model(X))
