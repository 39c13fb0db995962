import jax
import numpy as np
import pytest
from flax import nnx

import jaxquant as jq
from jaxquant.interop import state_dict
from tests.interop.exports import assert_same, layer, normal


def filled(make):
    """The model that `make` builds, with random weights that take no compilation."""
    graph, state = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    return nnx.merge(graph, jax.tree.map(lambda a: jax.device_put(normal(a.shape)), state))


class Layers(nnx.Module):
    def __init__(self, rngs):
        self.table = nnx.Embed(5, 4, rngs=rngs)
        self.heads = nnx.LinearGeneral(4, (2, 3), rngs=rngs)
        self.conv = nnx.Conv(4, 6, (2, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.scale = nnx.Param(jax.numpy.ones((2, 3)))


class Stack(nnx.Module):
    def __init__(self, rngs):
        keys = jax.random.split(rngs.params(), 2)
        self.layers = nnx.vmap(lambda key: nnx.Linear(64, 8, rngs=nnx.Rngs(key)))(keys)


def test_layers_get_pytorchs_names_and_axes():
    model = filled(Layers)
    expected = {
        "table.weight": model.table.embedding[...],
        "heads.weight": np.reshape(model.heads.kernel[...], (4, 6)).T,
        "heads.bias": np.ravel(model.heads.bias[...]),
        "conv.weight": np.transpose(model.conv.kernel[...], (3, 2, 0, 1)),
        "norm.weight": model.norm.scale[...],
        "norm.bias": model.norm.bias[...],
        "norm.running_mean": model.norm.mean[...],
        "norm.running_var": model.norm.var[...],
        "scale": model.scale[...],
    }
    weights = state_dict(model)
    assert weights.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(weights[name], array)


def test_a_stack_gives_each_layer_its_own_codes():
    model = jq.nnx.quantize_model(filled(Stack), "w8a8")
    weights = state_dict(
        model, stacked="layers", rename=lambda n: None if "bias" in n else f"m.{n}"
    )
    assert list(weights) == ["m.layers.0.weight", "m.layers.1.weight"]
    assert_same(weights["m.layers.1.weight"], model.layers.kernel[...][1].T)
    assert weights["m.layers.1.weight"].recipe.activations == "int8"


def test_a_trained_model_is_exported_once_it_is_converted(tmp_path):
    prepared = jq.nnx.prepare(layer(), jq.Recipe("int4", group=32, learn_scale=True))
    with pytest.raises(ValueError, match=r"jq\.nnx\.convert"):
        state_dict(prepared)
    model = jq.nnx.convert(prepared)
    jq.interop.save_huggingface(tmp_path, state_dict(model), config={})
    [again] = jq.interop.load_huggingface(tmp_path).values()
    assert_same(again, model.layers[0].kernel[...].T)


def test_what_has_no_such_names_is_refused():
    with pytest.raises(ValueError, match="merge_lora"):
        state_dict(filled(lambda rngs: nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs)))
    with pytest.raises(ValueError, match="both named 'same'"):
        state_dict(filled(Layers), rename=lambda name: "same")
    for path in ("blocks", "table"):
        with pytest.raises(ValueError, match=f"stacked= names '{path}'"):
            state_dict(filled(Layers), stacked=path)
    with pytest.raises(TypeError, match=r"takes an nnx\.Module"):
        state_dict({"kernel": normal((2, 2))})
