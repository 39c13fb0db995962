import types

import jax
import llama_metrics
import numpy as np
import pytest
from llama import Generator, Llama
from llama_checkpoint import load_model
from llama_metrics import Scorer, tokens_per_second, true_bytes, weight_count


@pytest.mark.slow
@pytest.mark.parametrize("start", [[], [1]])
def test_scores_match_a_token_by_token_sum(checkpoint, start):
    reference = load_model(checkpoint())
    model = jax.tree.map(lambda weight: weight * 0.9, reference)
    tokens, window = list(range(10, 30)), 8

    def log_probabilities(model, context):
        padded = np.array([context + [0] * (window - len(context))], np.int32)
        logits = np.float64(jax.jit(Llama.__call__)(model, padded))[0, len(context) - 1]
        return logits - np.log(np.exp(logits).sum())

    losses, divergences, stride = [], [], window - len(start)
    for index in range(1, len(tokens)):
        context = start + tokens[(index - 1) // stride * stride : index]
        log_p, log_q = log_probabilities(reference, context), log_probabilities(model, context)
        losses.append(-log_q[tokens[index]])
        divergences.append(np.exp(log_p) @ (log_p - log_q))

    scorer = Scorer(reference, tokens, window=window, start=start)
    assert scorer(model) == pytest.approx((np.exp(np.mean(losses)), np.mean(divergences)), rel=1e-3)
    assert scorer(reference).kl == pytest.approx(0, abs=1e-6)


def test_a_tied_embedding_counts_once(checkpoint):
    untied, tied = load_model(checkpoint()), load_model(checkpoint(tie_word_embeddings=True))
    assert weight_count(untied) - weight_count(tied) == 128 * 64
    assert true_bytes(tied) == 4 * weight_count(tied)


def test_misuse_is_refused(checkpoint):
    model = load_model(checkpoint())
    with pytest.raises(ValueError, match="too few"):
        Scorer(model, [1])
    with pytest.raises(ValueError, match="max_length of at least 9"):
        tokens_per_second(Generator(model, max_length=8), [1, 2], 6)


@pytest.mark.slow
def test_speed_counts_the_tokens_that_the_device_decodes_on_the_clock(checkpoint, monkeypatch):
    generator, steps = Generator(load_model(checkpoint()), max_length=16), []
    decode = generator._step
    monkeypatch.setattr(generator, "_step", lambda *args: steps.append(1) or decode(*args))
    monkeypatch.setattr(llama_metrics, "time", types.SimpleNamespace(perf_counter=steps.__len__))
    assert tokens_per_second(generator, [1, 2], 6) == 1  # The clock ticks once for each step.
