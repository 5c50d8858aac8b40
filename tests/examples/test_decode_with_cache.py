"""Decoding with a cache gives the tokens of a model that has none, and leaves the cache where it is."""

import math

import jax
import numpy as np
import pytest
from jax import lax

from autopar.testing import FREE_LINKS
from examples.decode_with_cache import Sizes, create, generate, main, make_plans
from tests.planning.helpers import GRID

TINY = Sizes(layers=1, width=32, heads=8, kv_heads=4, vocab=64, context=8, batch=4)
PROMPT = np.random.default_rng(0).integers(64, size=(4, 3), dtype=np.int32)


def next_tokens_in_numpy(params, tokens):
    def norm(x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)

    x = params["embed"][tokens] + params["position"][: tokens.shape[1]]
    for layer in params["layers"]:
        q, k, v = (np.einsum("btd,dnh->bnth", norm(x), layer[name]) for name in "qkv")
        k, v = (np.repeat(shared, TINY.heads // TINY.kv_heads, axis=1) for shared in (k, v))
        weights = np.tril(np.exp(q @ k.mT / math.sqrt(q.shape[-1])))
        x = x + np.einsum("bnth,nhd->btd", weights / weights.sum(-1, keepdims=True) @ v, layer["out"])
        up = norm(x) @ layer["up"]
        x = x + (up / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (up + 0.044715 * up**3)))) @ layer["down"]
    return (norm(x[:, -1:]) @ params["unembed"]).argmax(-1)


@pytest.mark.slow
def test_tokens_are_those_of_the_model_without_a_cache():
    prefill, decode = make_plans(TINY, 3, mesh=GRID, hardware=FREE_LINKS)
    params, cache = decode.init(create, jax.random.key(0), TINY)
    assert not cache["layers"][0]["k"].sharding.is_fully_replicated
    expected = PROMPT
    for _ in range(6):
        expected = np.hstack([expected, next_tokens_in_numpy(jax.device_get(params), expected)])

    @jax.jit
    def in_one_program(params, cache):
        def one_token(carry, _):
            return decode(params, *carry), carry[1][:, 0]

        return lax.scan(one_token, prefill(params, cache, PROMPT), length=6)[1].T

    np.testing.assert_array_equal(in_one_program(params, cache), expected[:, 3:])
    with pytest.raises(ValueError, match="too short"):
        generate(prefill, decode, params, cache, PROMPT, 7)
    np.testing.assert_array_equal(generate(prefill, decode, params, cache, PROMPT, 6), expected[:, 3:])


@pytest.mark.parametrize("batch", [1, 64])
def test_at_a_real_size_the_cache_is_split_and_only_activations_are_sent(batch):
    sizes = Sizes(layers=2, width=4096, heads=32, kv_heads=8, vocab=32000, context=131072 // batch, batch=batch)
    prefill, decode = make_plans(sizes, 512, mesh=8, hardware="h100")
    assert prefill.in_specs[:2] == decode.in_specs[:2] and prefill.out_specs == decode.out_specs
    shape = (batch, sizes.context, 8, 128)
    for spec in jax.tree.leaves(decode.in_specs[1]["layers"]):
        assert math.prod(spec.local_shape(shape)) == math.prod(shape) // 8
    gathering_the_smallest_weight = 7 / 8 * 4 * 4096 * 8 * 128
    assert decode.cost.wire_bytes < gathering_the_smallest_weight


@pytest.mark.slow
def test_the_script(capsys):
    main(Sizes())
    assert "Plan for extend on 8 devices" in capsys.readouterr().out
