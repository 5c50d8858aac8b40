"""Models unlike the workloads that the planner was tuned on, each with the layouts that an engineer would try."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.planning.helpers import f32

ADAM = optax.adam(1e-3)
BOTH = ("dp", "mp")


@dataclass(frozen=True)
class Model:
    """`gradients(params, batch)` gives the loss and its gradients. Integers in a batch are below `ids`."""

    gradients: Callable
    params: dict
    batch: dict
    ids: int = 1
    batch_dim: int = 0
    # By name: rules for the parameters, of which the rest are replicated, and the mesh axes that split the batch.
    own_layouts: dict = field(default_factory=dict)

    def step(self, params, opt_state, batch):
        loss, grads = self.gradients(params, batch)
        updates, opt_state = ADAM.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, loss

    def abstract_args(self):
        return self.params, jax.eval_shape(ADAM.init, self.params), self.batch

    def random_args(self):
        rng = np.random.default_rng(0)

        def draw(leaf, scale=1.0):
            if leaf.dtype == jnp.int32:
                return rng.integers(self.ids, size=leaf.shape, dtype=np.int32)
            return scale * rng.standard_normal(leaf.shape, np.float32)

        params, opt_state, batch = self.abstract_args()
        return (
            jax.tree.map(lambda leaf: draw(leaf, math.prod(leaf.shape[:-1] or leaf.shape) ** -0.5), params),
            jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), opt_state),
            jax.tree.map(draw, batch),
        )

    def layouts(self):
        """`in_specs` by name, for a mesh of 8 devices with the axes "dp" and "mp"."""

        def longest_dim(leaf):
            dim = int(np.argmax(leaf.shape))
            return P(*[None] * dim, BOTH) if leaf.shape[dim] % 8 == 0 else P()

        params = {"data parallel": (P(), BOTH), "fsdp": (jax.tree.map(longest_dim, self.params), BOTH)}
        params |= {name: (ap.Rules(rules | {"": P()}), axes) for name, (rules, axes) in self.own_layouts.items()}
        return {name: (specs, None, P(*[None] * self.batch_dim, axes)) for name, (specs, axes) in params.items()}


def i32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def rms_norm(x):
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def recommender(rows=(20_000_000, 10_000_000, 4_000_000, 1_000_000, 100_000, 1000), width=128, hidden=1024, batch=8192):
    """Bags of four embeddings per table, their pairwise products, and an MLP."""
    count = len(rows) + 1

    def loss(params, batch):
        bags = [table[batch["ids"][:, i]].sum(1) for i, table in enumerate(params["tables"])]
        dense = jnp.tanh(batch["dense"] @ params["bottom"])
        features = jnp.stack([dense, *bags], 1)
        pairs = jnp.einsum("bfd,bgd->bfg", features, features)
        x = jnp.concatenate([dense, pairs.reshape(len(pairs), -1)], 1)
        for w in params["top"]:
            x = jax.nn.gelu(x @ w)
        return optax.sigmoid_binary_cross_entropy(x @ params["head"], batch["clicks"] > 0).mean()

    params = {
        "tables": [f32(n, width) for n in rows],
        "bottom": f32(13, width),
        "top": [f32(width + count**2, hidden), f32(hidden, hidden), f32(hidden, hidden)],
        "head": f32(hidden),
    }
    inputs = {"ids": i32(batch, len(rows), 4), "dense": f32(batch, 13), "clicks": f32(batch)}
    layouts = {"rows": ({"tables": P(BOTH)}, BOTH), "columns": ({"tables": P(None, BOTH)}, BOTH)}
    return Model(jax.value_and_grad(loss), params, inputs, min(rows), own_layouts=layouts)


def encoder_decoder(layers=6, width=1024, heads=16, vocab=32128, source=512, target=128, batch=64):
    """A T5-like transformer, with one embedding for both stacks and the output."""

    def attend(p, x, context, causal=False):
        q, k, v = (jnp.einsum("bsd,dhe->bshe", y, p[n]) for y, n in ((x, "q"), (context, "k"), (context, "v")))
        return jnp.einsum("bshe,hed->bsd", jax.nn.dot_product_attention(q, k, v, is_causal=causal), p["o"])

    def stack(blocks, x, memory=None):
        for p in blocks:
            normed = rms_norm(x)
            x += attend(p["self"], normed, normed, causal=memory is not None)
            if memory is not None:
                x += attend(p["cross"], rms_norm(x), memory)
            x += jax.nn.gelu(rms_norm(x) @ p["up"]) @ p["down"]
        return rms_norm(x)

    def loss(params, batch):
        memory = stack(params["encoder"], params["embed"][batch["source"]])
        x = stack(params["decoder"], params["embed"][batch["target"][:, :-1]], memory)
        return cross_entropy(x @ params["embed"].T, batch["target"][:, 1:])

    attention = dict.fromkeys("qkv", f32(width, heads, width // heads)) | {"o": f32(heads, width // heads, width)}
    block = {"self": attention, "up": f32(width, 4 * width), "down": f32(4 * width, width)}
    params = {
        "embed": f32(vocab, width),
        "encoder": [block] * layers,
        "decoder": [block | {"cross": attention}] * layers,
    }
    inputs = {"source": i32(batch, source), "target": i32(batch, target + 1)}
    megatron = {"/(q|k|v|up)$": P(None, "mp"), "/(o|down)$|embed": P("mp")}
    return Model(jax.value_and_grad(loss), params, inputs, vocab, own_layouts={"megatron": (megatron, "dp")})


def unet(channels=(128, 256, 512, 1024), size=128, batch=64):
    """Group norms, average pooling, transposed convolutions and skip connections."""
    dims = ("NHWC", "HWIO", "NHWC")

    def conv(x, w):
        return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=dims)

    def block(p, x):
        for w in (p["first"], p["second"]):
            x = conv(x, w)
            groups = x.reshape(*x.shape[:3], 8, -1)
            x = jax.nn.silu(jax.nn.standardize(groups, (1, 2, 4)).reshape(x.shape))
        return x

    def loss(params, batch):
        x, skips = batch["image"] + batch["noise"], []
        for p in params["down"][:-1]:
            skips.append(block(p, x))
            x = jax.lax.reduce_window(skips[-1], 0.0, jax.lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4
        x = block(params["down"][-1], x)
        for p in reversed(params["up"]):
            x = jax.lax.conv_transpose(x, p["grow"], (2, 2), "SAME", dimension_numbers=dims)
            x = block(p, jnp.concatenate([x, skips.pop()], -1))
        return jnp.mean((conv(x, params["out"]) - batch["noise"]) ** 2)

    def weights(before, after):
        return {"first": f32(3, 3, before, after), "second": f32(3, 3, after, after)}

    pairs = list(zip((3, *channels), channels, strict=False))
    params = {
        "down": [weights(*pair) for pair in pairs],
        "up": [weights(2 * narrow, narrow) | {"grow": f32(2, 2, wide, narrow)} for narrow, wide in pairs[1:]],
        "out": f32(1, 1, channels[0], 3),
    }
    inputs = dict.fromkeys(("image", "noise"), f32(batch, size, size, 3))
    megatron = {"first": P(None, None, None, "mp"), "second": P(None, None, "mp")}
    return Model(jax.value_and_grad(loss), params, inputs, own_layouts={"megatron": (megatron, "dp")})


def lstm(layers=2, width=2048, vocab=32000, steps=256, batch=256):
    """A language model that scans over time."""

    def layer(p, xs):
        def cell(carry, x):
            h, c = carry
            i, f, g, o = jnp.split(x @ p["input"] + h @ p["hidden"] + p["bias"], 4, -1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        return jax.lax.scan(cell, (jnp.zeros_like(xs[0]),) * 2, xs)[1]

    def loss(params, batch):
        tokens = batch["tokens"].T
        xs = params["embed"][tokens[:-1]]
        for p in params["cells"]:
            xs = layer(p, xs)
        return cross_entropy(xs @ params["head"], tokens[1:])

    cell = {"input": f32(width, 4 * width), "hidden": f32(width, 4 * width), "bias": f32(4 * width)}
    params = {"embed": f32(vocab, width), "cells": [cell] * layers, "head": f32(width, vocab)}
    layouts = {"megatron": ({"input|hidden|head": P(None, "mp"), "embed": P("mp")}, "dp")}
    return Model(jax.value_and_grad(loss), params, {"tokens": i32(batch, steps + 1)}, vocab, own_layouts=layouts)


def accumulation(layers=8, width=2048, microbatches=16, batch=16384):
    """A residual MLP whose gradient is taken inside a scan over microbatches."""

    def loss(params, batch):
        x = batch["x"]
        for p in params["blocks"]:
            x += jax.nn.gelu(rms_norm(x) @ p["up"]) @ p["down"]
        return jnp.mean((x - batch["y"]) ** 2)

    def gradients(params, batch):
        def add(total, microbatch):
            return jax.tree.map(jnp.add, total, jax.value_and_grad(loss)(params, microbatch)), None

        total, _ = jax.lax.scan(add, (0.0, jax.tree.map(jnp.zeros_like, params)), batch)
        return jax.tree.map(lambda x: x / microbatches, total)

    params = {"blocks": [{"up": f32(width, 4 * width), "down": f32(4 * width, width)}] * layers}
    inputs = dict.fromkeys("xy", f32(microbatches, batch, width))
    layouts = {"megatron": ({"up": P(None, "mp"), "down": P("mp")}, "dp")}
    return Model(gradients, params, inputs, batch_dim=1, own_layouts=layouts)


REAL = {model.__name__: model() for model in (recommender, encoder_decoder, unet, lstm, accumulation)}
TINY = {
    "recommender": recommender(rows=(64, 24), width=8, hidden=32, batch=256),
    "encoder_decoder": encoder_decoder(layers=1, width=16, heads=4, vocab=32, source=16, target=8, batch=16),
    "unet": unet(channels=(16, 32), size=8, batch=8),
    "lstm": lstm(layers=2, width=8, vocab=32, steps=12, batch=32),
    "accumulation": accumulation(layers=3, width=8, microbatches=2, batch=256),
}
