"""Models that other packages define, unmodified. Run with `pytest -m packages`.

The first test downloads sentence-transformers/all-MiniLM-L6-v2.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import testing

pytestmark = [pytest.mark.packages, pytest.mark.filterwarnings("ignore:.*runs on XLA")]
KEY = jax.random.key(0)
TOKENS = jnp.array([[2, 17, 5, 63, 9, 30]])
RECIPE = jq.Recipe.named("w4a16", group=32)


@pytest.fixture(autouse=True)
def _full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def check(fn, params, batch, *, products, floats=()):
    """This many weights reach their products as codes, and only the matrices `floats` stay float.

    Outputs match the model on dequantized weights. So do the gradients of a float batch and of
    every bias and norm, which for tokens are what passes back through the products.
    """
    small = jq.quantize_params(fn, params, RECIPE, data=[batch])
    fused = jq.fuse(fn, strict=True)
    uses = jq.explain(fused, small, batch)
    assert len({use.name for use in uses if use.path in ("xla", "pallas")}) == products
    assert [u.name for u in uses if u.path not in ("xla", "pallas", "lookup")] == list(floats)

    trainable, frozen = jq.partition((small, batch))

    def with_gradients(run):
        def outputs(trainable):
            y, pull = jax.vjp(lambda own: run(*jq.combine(own, frozen)), trainable)
            return y, pull(jax.random.normal(KEY, y.shape))

        y, gradients = jax.jit(outputs)(trainable)
        return y, np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradients)])

    expected = with_gradients(lambda params, batch: fn(jq.dequantize_params(params), batch))
    for actual, reference in zip(with_gradients(fused), expected, strict=True):
        assert np.any(reference)
        testing.assert_product(actual, reference, tolerance=1e-4)
    return small


def test_a_pretrained_bert_of_transformers():
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.FlaxBertModel.from_pretrained(name)
    texts = [
        "A cat sleeps on the sofa.",
        "The kitten naps on a couch.",
        "Interest rates rose today.",
    ]
    batch = dict(
        transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="np")
    )

    def embed(params, batch):
        output = model(**batch, params=params)
        mask = batch["attention_mask"][..., None]
        return jnp.stack([(output.last_hidden_state * mask).sum(1), output.pooler_output])

    small = check(embed, model.params, batch, products=6 * 6 + 1)
    assert isinstance(small["embeddings"]["word_embeddings"]["embedding"], jq.QTensor)
    ours, theirs = (
        (y := fn(p, batch)[0]) / np.linalg.norm(y, axis=1, keepdims=True)
        for fn, p in ((jq.fuse(embed), small), (jax.jit(embed), model.params))
    )
    assert (ours * theirs).sum(1).min() > 0.95
    assert ours[0] @ ours[1] > ours[0] @ ours[2] + 0.3


def test_a_vit_of_transformers():
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "image_size": 8, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    model = transformers.FlaxViTForImageClassification(config)
    check(
        lambda params, images: model(images, params=params).logits,
        model.params,
        jax.random.normal(KEY, (2, 3, 8, 8)),
        products=2 * 6 + 2,
        floats=[f"vit/embeddings/{name}" for name in ("cls_token", "position_embeddings")],
    )


def test_gemma_with_its_cache():
    from gemma import gm

    config = gm.nn.Gemma3_270M.config
    sizes = {"num_embed": 64, "embed_dim": 64, "hidden_dim": 128, "num_heads": 2, "head_dim": 32}
    config = dataclasses.replace(config, attention_types=config.attention_types[-2:], **sizes)
    model = gm.nn.Gemma3_270M(config=config, dtype=jnp.float32)
    variables = jax.jit(model.init)(KEY, TOKENS)
    small = check(
        lambda v, tokens: model.apply(v, tokens).logits, variables, TOKENS, products=2 * 5 + 1
    )

    step = {
        "cache": model.init_cache(batch_size=1, dtype=jnp.float32, cache_length=4),
        "positions": jnp.zeros((1, 1), jnp.int32),
        "attention_mask": jnp.arange(4).reshape(1, 1, 4) < 1,
    }
    ours = jq.fuse(model.apply, strict=True)(small, TOKENS[:, :1], **step)
    theirs = model.apply(jq.dequantize_params(small), TOKENS[:, :1], **step)
    for actual, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_gemmas_mixture_of_experts():
    from gemma.gm.nn.gemma4._moe import MoERagged

    model = MoERagged(features=64, hidden_dim=32, num_experts=4, num_experts_per_datapoint=2)
    x = jax.random.normal(KEY, (1, 6, 64))
    check(model.apply, jax.jit(model.init)(KEY, x), x, products=3)


def test_equinox_layers():
    import equinox as eqx

    keys = iter(jax.random.split(KEY, 6))
    layers = {
        "embedding": eqx.nn.Embedding(64, 32, key=next(keys)),
        "convolution": eqx.nn.Conv1d(32, 32, 3, padding=1, use_bias=False, key=next(keys)),
        "attention": eqx.nn.MultiheadAttention(2, 32, key=next(keys)),
        "cell": eqx.nn.GRUCell(32, 32, key=next(keys)),
        "head": eqx.nn.MLP(32, 8, 64, 2, key=next(keys)),
    }

    def one(m, x):
        x = m["convolution"]((x + jax.vmap(m["embedding"])(TOKENS[0])).T).T
        x = m["attention"](x, x, x)
        return m["head"](jax.lax.scan(lambda h, x: (m["cell"](x, h), None), x[0], x)[0])

    x = jax.random.normal(KEY, (2, 6, 32))
    small = check(lambda m, x: jax.vmap(lambda x: one(m, x))(x), layers, x, products=1 + 4 + 2 + 3)
    head = small["head"]  # A model that holds its own weights is a function too.
    np.testing.assert_allclose(
        jq.fuse(head)(x[0, 0]), jq.dequantize_params(head)(x[0, 0]), atol=1e-5
    )


def test_haiku_layers():
    import haiku as hk

    def network(x):
        x = hk.Conv1D(32, 3)(x)
        x = hk.MultiHeadAttention(2, 16, w_init=hk.initializers.VarianceScaling())(x, x, x)
        core = hk.LSTM(32)
        return hk.dynamic_unroll(core, x, core.initial_state(len(x)), time_major=False)[0]

    model, x = hk.without_apply_rng(hk.transform(network)), jax.random.normal(KEY, (2, 6, 32))
    check(model.apply, jax.jit(model.init)(KEY, x), x, products=1 + 4 + 1)
