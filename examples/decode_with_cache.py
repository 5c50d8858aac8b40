"""Generate tokens with a KV cache, on all devices. The transformer is plain JAX, with random weights.

    python examples/decode_with_cache.py

One function serves for the prompt and for each later token. The decoding step is planned first, as it runs most often,
and the prompt's plan is pinned to its specs, so neither the weights nor the cache move between the two. With no
accelerator, 8 CPU devices are emulated.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import autopar as ap


@dataclass(frozen=True)
class Sizes:
    layers: int = 2
    width: int = 512
    heads: int = 16
    kv_heads: int = 8
    vocab: int = 1024
    context: int = 64
    batch: int = 8


def create(key: jax.Array, sizes: Sizes) -> tuple[Any, Any]:
    """The weights, and an empty cache."""
    keys = iter(jax.random.split(key, 3 + 6 * sizes.layers))
    width, head = sizes.width, sizes.width // sizes.heads

    def weight(*shape):
        return jax.random.normal(next(keys), shape) / width**0.5

    def layer():
        attention = {name: weight(width, sizes.kv_heads, head) for name in "kv"}
        attention |= {"q": weight(width, sizes.heads, head), "out": weight(sizes.heads, head, width)}
        return attention | {"up": weight(width, 4 * width), "down": weight(4 * width, width)}

    params = {"embed": weight(sizes.vocab, width), "position": weight(sizes.context, width)}
    params |= {"layers": [layer() for _ in range(sizes.layers)], "unembed": weight(width, sizes.vocab)}
    shape = (sizes.batch, sizes.context, sizes.kv_heads, head)
    layers = [{"k": jnp.zeros(shape), "v": jnp.zeros(shape)} for _ in range(sizes.layers)]
    return params, {"length": jnp.int32(0), "layers": layers}


def norm(x):
    return x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6)


def extend(params, cache, tokens):
    """Appends `tokens[batch, count]` to the cache, and gives the likeliest next token of each row."""
    start = cache["length"]
    positions = start + jnp.arange(tokens.shape[1])
    visible = jnp.arange(len(params["position"])) <= positions[:, None]
    x, layers = params["embed"][tokens] + params["position"][positions], []
    for layer, past in zip(params["layers"], cache["layers"], strict=True):
        new = {name: jnp.einsum("btd,dnh->btnh", norm(x), layer[name]) for name in "qkv"}
        layers.append({name: lax.dynamic_update_slice_in_dim(past[name], new[name], start, 1) for name in "kv"})
        mixed = jax.nn.dot_product_attention(new["q"], layers[-1]["k"], layers[-1]["v"], mask=visible[None, None])
        x += jnp.einsum("btnh,nhd->btd", mixed, layer["out"])
        x += jax.nn.gelu(norm(x) @ layer["up"]) @ layer["down"]
    logits = norm(x[:, -1:]) @ params["unembed"]
    return {"length": start + tokens.shape[1], "layers": layers}, logits.argmax(-1)


def make_plans(sizes: Sizes, prompt_length: int, **options: Any) -> tuple[ap.Plan, ap.Plan]:
    """For the prompt, and for one token. It needs no devices, so `sizes` may be those of a real model."""
    params, cache = jax.eval_shape(lambda: create(jax.random.key(0), sizes))
    prompt, token = (jax.ShapeDtypeStruct((sizes.batch, count), jnp.int32) for count in (prompt_length, 1))
    # The token comes back, like the cache, so the weights would be taken for the input. But nothing is fed here.
    decode = ap.plan(extend, params, cache, token, input_argnums=(), donate_argnums=1, **options)
    options |= {"mesh": decode.mesh, "in_specs": (*decode.in_specs[:2], None), "out_specs": decode.out_specs}
    return ap.plan(extend, params, cache, prompt, input_argnums=2, donate_argnums=1, **options), decode


def generate(prefill: Callable, decode: Callable, params, cache, prompt, count: int) -> np.ndarray:
    if prompt.shape[1] + count - 1 > len(params["position"]):
        raise ValueError("the cache is too short for the prompt and the new tokens")
    cache, token = prefill(params, cache, prompt)
    tokens = [token]
    for _ in range(count - 1):
        cache, token = decode(params, cache, token)
        tokens.append(token)
    return np.concatenate(tokens, axis=1)


def main(sizes: Sizes, prompt_length: int = 16, count: int = 12) -> None:
    prefill, decode = make_plans(sizes, prompt_length)
    print(decode.explain())
    params, cache = decode.init(create, jax.random.key(0), sizes)
    prompt = np.random.default_rng(0).integers(sizes.vocab, size=(sizes.batch, prompt_length), dtype=np.int32)
    print(generate(prefill, decode, params, cache, prompt, count))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    main(Sizes())
