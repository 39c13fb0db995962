"""A plain Llama in Flax NNX, with a KV cache and greedy generation.

The layers are Flax's own, called in the usual way. Only the cache knows of quantization.

    model = Llama(config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    logits = model(tokens)
    new_tokens = Generator(model, max_length=128, cache="int8").generate([1, 2, 3], count=20)
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

import jaxquant as jq

PROMPT_PIECE = 512  # A longer prompt is read in pieces, whose attention scores fit in memory.

type Tokens = jax.Array | jq.QTensor  # The keys or the values of a cache.


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary position embedding. `factor` stretches the context, as `rope_type` says.

    `factors` slows each pair of features by its own amount, which is how GGUF stores Llama 3's.
    """

    theta: float = 10_000.0
    rope_type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192
    factors: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.rope_type not in ("default", "linear", "llama3"):
            raise ValueError(
                f"rope type {self.rope_type!r} is not supported. Choose a model whose rope type "
                "is 'default', 'linear' or 'llama3'."
            )

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        """Reads the rope settings out of a whole Hugging Face config."""
        # transformers 5 merged `rope_scaling` and `rope_theta` into `rope_parameters`.
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if not isinstance(given, Mapping):
            raise ValueError(f"the rope settings must be an object, not {given!r}.")
        settings = {
            "rope_theta": config.get("rope_theta"),
            "original_max_position_embeddings": config.get("max_position_embeddings"),
            **given,
        }
        rope = cls(
            theta=_positive(settings, "rope_theta", 10_000.0),
            rope_type=given.get("rope_type") or given.get("type") or "default",
            factors=tuple(config.get("rope_factors", ())),
        )
        needed = {
            "default": [],
            "linear": ["factor"],
            "llama3": [
                "factor",
                "low_freq_factor",
                "high_freq_factor",
                "original_max_position_embeddings",
            ],
        }[rope.rope_type]
        return dataclasses.replace(rope, **{key: _positive(settings, key) for key in needed})

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Radians per position, for each of a head's `head_dim // 2` pairs of features."""
        plain = self.theta ** (-np.arange(0, head_dim, 2) / head_dim) / (self.factors or 1)
        if self.rope_type == "default":
            return plain
        if self.rope_type == "linear":
            return plain / self.factor
        # Llama 3 slows only the pairs that turned few times over the original context.
        turns = self.original_max_position_embeddings * plain / (2 * np.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0.0, 1.0])
        return plain * (kept + (1 - kept) / self.factor)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A Llama's sizes, under the names that Hugging Face's config.json gives them."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope: Rope = Rope()

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})."
            )
        if self.head_dim % 2:
            raise ValueError(f"head_dim ({self.head_dim}) must be even: rope turns pairs.")
        if len(self.rope.factors) not in (0, self.head_dim // 2):
            raise ValueError(f"rope's {len(self.rope.factors)} factors must be half of head_dim.")

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        """Reads a parsed config.json, with transformers' defaults for what it leaves out."""
        activation = config.get("hidden_act", "silu")
        if activation not in ("silu", "swish"):
            raise ValueError(
                f"hidden_act {activation!r} is not supported. Choose a model that uses 'silu'."
            )
        size = functools.partial(_positive, config, whole=True)
        hidden_size, heads = size("hidden_size"), size("num_attention_heads")
        return cls(
            vocab_size=size("vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=size("intermediate_size"),
            num_hidden_layers=size("num_hidden_layers"),
            num_attention_heads=heads,
            num_key_value_heads=size("num_key_value_heads", heads),
            head_dim=size("head_dim", hidden_size // heads),
            max_position_embeddings=size("max_position_embeddings", 2048),
            rms_norm_eps=_positive(config, "rms_norm_eps", 1e-6),
            attention_bias=bool(config.get("attention_bias")),
            mlp_bias=bool(config.get("mlp_bias")),
            tie_word_embeddings=bool(config.get("tie_word_embeddings")),
            rope=Rope.from_dict(config),
        )


def _positive(
    settings: Mapping[str, Any], key: str, default: float | None = None, *, whole: bool = False
) -> Any:
    value = default if settings.get(key) is None else settings[key]
    if value is None:
        raise ValueError(f"{key} is missing. Add it.")
    if not isinstance(value, int if whole else int | float) or not value > 0:
        kind = "integer" if whole else "number"
        raise ValueError(f"{key} must be a positive {kind}, not {value!r}.")
    return value


class Cache(NamedTuple):
    """The keys and values of the tokens so far, as (batch, max_length, key-value heads, head_dim).

    Each layer has tensors of its own, which a kernel reads where they lie. Layers that run under
    `scan` have one stack of them.
    """

    keys: tuple[Tokens, ...] | Tokens
    values: tuple[Tokens, ...] | Tokens
    length: jax.Array  # An array, so that one compiled step serves every position.

    def appended(self, layer: Any, keys: jax.Array, values: jax.Array) -> "Cache":
        """The cache with one layer's new tokens. `length` stays, as other layers still need it."""

        def write(layers: Any, new: jax.Array) -> Any:
            if not isinstance(layers, tuple):
                return jq.dynamic_update_slice(layers, new[None], (layer, 0, self.length, 0, 0))
            written = jq.dynamic_update_slice(layers[layer], new, (0, self.length, 0, 0))
            return *layers[:layer], written, *layers[layer + 1 :]

        return self._replace(keys=write(self.keys, keys), values=write(self.values, values))

    def attend(self, layer: Any, queries: jax.Array) -> jax.Array:
        """Causal attention in one layer, for the tokens that were just appended to it."""
        lengths = jnp.full(len(queries), self.length + queries.shape[1])
        options: Any = {"key_value_seq_lengths": lengths, "is_causal": True, "align": "end"}
        if isinstance(self.keys, tuple) or isinstance(self.values, tuple):
            return jq.dot_product_attention(
                queries, self.keys[layer], self.values[layer], **options
            )
        return jq.dot_product_attention(queries, self.keys, self.values, layer=layer, **options)


def _linear(inputs: int, outputs: int, bias: bool, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=bias, dtype=dtype, param_dtype=dtype, rngs=rngs)


def _norm(config: Config, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(
        config.hidden_size, epsilon=config.rms_norm_eps, dtype=dtype, param_dtype=dtype, rngs=rngs
    )


def _rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Turns (batch, length, heads, head_dim) by angles of shape (length, head_dim // 2)."""
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    # Hugging Face checkpoints pair feature i with i + head_dim // 2, not with its neighbour.
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


class Attention(nnx.Module):
    """Causal grouped-query attention."""

    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.head_dim = config.head_dim
        hidden, bias = config.hidden_size, config.attention_bias
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        self.q_proj = _linear(hidden, queries, bias, dtype, rngs)
        self.k_proj = _linear(hidden, keys, bias, dtype, rngs)
        self.v_proj = _linear(hidden, keys, bias, dtype, rngs)
        self.o_proj = _linear(queries, hidden, bias, dtype, rngs)

    def __call__(
        self, x: jax.Array, angles: jax.Array, cache: Cache | None, layer: int | jax.Array
    ) -> tuple[jax.Array, Cache | None]:
        batch, length, _ = x.shape
        by_head = (batch, length, -1, self.head_dim)
        q = _rotate(self.q_proj(x).reshape(by_head), angles)
        k = _rotate(self.k_proj(x).reshape(by_head), angles)
        v = self.v_proj(x).reshape(by_head)
        if cache is None:
            # cuDNN never writes the scores out, which dominate a long sequence's time.
            fits = q.dtype.itemsize == 2 and length % 256 == 0 and self.head_dim in (64, 128)
            flash = fits and getattr(jax.devices()[0], "compute_capability", "")[:2] in ("8.", "9.")
            attended = jax.nn.dot_product_attention(
                q, k, v, is_causal=True, implementation="cudnn" if flash else None
            )
        else:
            cache = cache.appended(layer, k, v)
            attended = cache.attend(layer, q)
        return self.o_proj(attended.reshape(batch, length, -1)), cache


class MLP(nnx.Module):
    """The gated feed-forward network (SwiGLU)."""

    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        hidden, wide = config.hidden_size, config.intermediate_size
        self.gate_proj = _linear(hidden, wide, config.mlp_bias, dtype, rngs)
        self.up_proj = _linear(hidden, wide, config.mlp_bias, dtype, rngs)
        self.down_proj = _linear(wide, hidden, config.mlp_bias, dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    """One decoder layer."""

    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.input_layernorm = _norm(config, dtype, rngs)
        self.self_attn = Attention(config, dtype=dtype, rngs=rngs)
        self.post_attention_layernorm = _norm(config, dtype, rngs)
        self.mlp = MLP(config, dtype=dtype, rngs=rngs)

    def __call__(
        self, x: jax.Array, angles: jax.Array, cache: Cache | None, layer: int | jax.Array
    ) -> tuple[jax.Array, Cache | None]:
        attended, cache = self.self_attn(self.input_layernorm(x), angles, cache, layer)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Llama(nnx.Module):
    """A Llama whose weights and activations are both of `dtype`.

    Parameters have paths such as `layers/0/self_attn/q_proj/kernel`. With `scan=True` the layers
    are stacked on a leading axis, as `layers/self_attn/q_proj/kernel`, and run under `nnx.scan`,
    which compiles one layer in place of all of them.
    """

    def __init__(
        self, config: Config, *, dtype: DTypeLike = jnp.float32, scan: bool = False, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        self.dtype = jnp.dtype(dtype)
        self.embed_tokens = nnx.Embed(
            config.vocab_size, config.hidden_size, dtype=dtype, param_dtype=dtype, rngs=rngs
        )

        def block(key: jax.Array) -> Block:
            return Block(config, dtype=dtype, rngs=nnx.Rngs(key))

        keys = jax.random.split(rngs.params(), config.num_hidden_layers)
        self.layers: Block | nnx.List[Block] = (
            nnx.vmap(block)(keys) if scan else nnx.List([block(key) for key in keys])
        )
        self.norm = _norm(config, dtype, rngs)
        if not config.tie_word_embeddings:
            self.lm_head = _linear(config.hidden_size, config.vocab_size, False, dtype, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Next-token logits (batch, length, vocabulary) for tokens (batch, length)."""
        return self.head(self.hidden_states(tokens))

    def hidden_states(self, tokens: jax.Array, cache: Cache | None = None) -> jax.Array:
        """What `head` takes, of shape (batch, length, hidden_size), after any tokens in `cache`."""
        return self._run(tokens, cache)[0]

    def head(self, hidden: jax.Array) -> jax.Array:
        """Logits for hidden states."""
        if self.config.tie_word_embeddings:
            return self.embed_tokens.attend(hidden)
        return self.lm_head(hidden)

    def empty_cache(self, batch: int, max_length: int, cache: str | None = None) -> Cache:
        """A cache with room for `max_length` tokens, of floats or in a format such as "int8"."""
        layers = self.config.num_hidden_layers
        shape = batch, max_length, self.config.num_key_value_heads, self.config.head_dim

        def empty(shape: tuple[int, ...]) -> tuple[Tokens, Tokens]:
            if cache is None:
                return jnp.zeros(shape, self.dtype), jnp.zeros(shape, self.dtype)
            return jq.kv_cache(shape, cache, self.dtype)

        if isinstance(self.layers, Block):
            return Cache(*empty((layers, *shape)), jnp.int32(0))
        keys, values = zip(*(empty(shape) for _ in range(layers)), strict=True)
        return Cache(keys, values, jnp.int32(0))

    def extend(self, tokens: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        """Appends tokens (batch, length) to a cache, which must have room for them.

        Returns the logits (batch, vocabulary) that follow the last token, and the new cache.
        """
        hidden, filled = self._run(tokens, cache)
        assert filled is not None
        return self.head(hidden[:, -1]), filled._replace(length=cache.length + tokens.shape[1])

    def _run(self, tokens: jax.Array, cache: Cache | None) -> tuple[jax.Array, Cache | None]:
        if tokens.ndim != 2:
            raise ValueError(f"tokens must have shape (batch, length), not {tokens.shape}.")
        positions = jnp.arange(tokens.shape[1]) + (0 if cache is None else cache.length)
        # float32 whatever the model's dtype: bfloat16 cannot count past 256.
        frequencies = self.config.rope.frequencies(self.config.head_dim)
        angles = positions[:, None] * jnp.asarray(frequencies, jnp.float32)

        # The whole cache is carried, because scanning over it would copy it at every token.
        def step(
            carry: tuple[jax.Array, Cache | None], block: Block, layer: int | jax.Array
        ) -> tuple[jax.Array, Cache | None]:
            x, cache = carry
            return block(x, angles, cache, layer)

        carry = (self.embed_tokens(tokens), cache)
        if isinstance(self.layers, Block):
            scanned = nnx.scan(step, in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry)
            layers = jnp.arange(self.config.num_hidden_layers, dtype=jnp.int32)
            carry = scanned(carry, self.layers, layers)
        else:
            for layer, block in enumerate(self.layers):
                carry = step(carry, block, layer)
        x, cache = carry
        return self.norm(x), cache


def next_tokens(model: Llama, tokens: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
    """The likeliest tokens (batch, 1) after `tokens`, and the cache that holds `tokens` too."""
    logits, cache = model.extend(tokens, cache)
    return jnp.argmax(logits, axis=-1, keepdims=True), cache


class Generator:
    """Greedy decoding, of up to `max_length` tokens with the prompt.

    It compiles once for each shape of prompt and once for decoding, so keep it to reuse that work.
    `cache` is the format of the keys and values, such as "int8". By default they are floats.
    """

    def __init__(self, model: Llama, max_length: int, cache: str | None = None) -> None:
        self.max_length = max_length
        self._empty_cache = functools.partial(model.empty_cache, max_length=max_length, cache=cache)
        # Walking a model's graph takes longer than a GPU takes over a token, so it is walked once.
        # The cache is donated, so that it is written in place. No variable is shared, so NNX
        # needs no graph.
        self._step = nnx.jit_partial(jq.fuse(next_tokens), model, donate_argnums=2, graph=False)

    def stream(self, prompts: jax.Array | np.ndarray) -> Iterator[jax.Array]:
        """Yields tokens (batch, 1) that follow prompts (batch, length), up to `max_length`.

        Each token is started before the last one is handed out, so Python's work overlaps it.
        """
        length = prompts.shape[-1]
        if not 0 < length < self.max_length:
            raise ValueError(
                f"The prompt has {length} tokens, but max_length={self.max_length} allows 1 to "
                f"{self.max_length - 1}."
            )
        cache = self._empty_cache(len(prompts))
        for first in range(0, length, PROMPT_PIECE):
            tokens, cache = self._step(jnp.asarray(prompts[:, first : first + PROMPT_PIECE]), cache)
        for _ in range(self.max_length - length - 1):
            tokens.copy_to_host_async()
            following, cache = self._step(tokens, cache)
            yield tokens
            tokens = following
        yield tokens

    def generate(self, prompt: Sequence[int], count: int, stop: Collection[int] = ()) -> list[int]:
        """The `count` tokens that follow one prompt, or those before the first in `stop`."""
        return list(self.continuation(prompt, count, stop))

    def continuation(
        self, prompt: Sequence[int], count: int, stop: Collection[int] = ()
    ) -> Iterator[int]:
        """Yields the tokens of `generate`, each as soon as it is known."""
        if len(prompt) + count > self.max_length:
            raise ValueError(
                f"{len(prompt)} prompt tokens and {count} new ones do not fit in "
                f"max_length={self.max_length}. Raise it, or ask for fewer."
            )
        stream = itertools.islice(self.stream(np.array([prompt], np.int32)), count)
        tokens = (token.item() for token in stream)
        return itertools.takewhile(lambda token: token not in stop, tokens)
