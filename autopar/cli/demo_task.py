"""What the demo trains: a byte-level GPT on the Python language reference. All of it is written for one device."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
import optax

from autopar.models import gpt2

# Large enough that splitting pays on emulated devices, and small enough to train in seconds on two cores.
CONFIG = gpt2.Config(vocab_size=256, n_positions=48, n_embd=128, n_layer=2, n_head=8)
# 24 rows split evenly over 1, 2, 3, 4, 6, 8 or 12 devices.
BATCH = jax.ShapeDtypeStruct((24, CONFIG.n_positions + 1), np.int32)

# A gentle schedule: at three times this rate, rounding alone visibly drives two runs apart.
_OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(1e-4, 1e-3, 20)))


def init_state(key: jax.Array) -> tuple[gpt2.Params, optax.OptState]:
    params = gpt2.init(CONFIG, key)
    return params, _OPTIMIZER.init(params)


def train_step(
    params: gpt2.Params, opt_state: optax.OptState, tokens: jax.Array
) -> tuple[gpt2.Params, optax.OptState, jax.Array]:
    # Accelerators round matmul inputs by default, which would blur the comparison with a single device.
    with jax.default_matmul_precision("highest"):
        loss, grads = jax.value_and_grad(partial(gpt2.loss, CONFIG))(params, tokens)
    updates, opt_state = _OPTIMIZER.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


def batches(seed: int) -> Iterator[np.ndarray]:
    """Endless batches of random passages from the text that `help()` shows, as UTF-8 bytes."""
    from pydoc_data.topics import topics  # most of a megabyte, which other commands should not load

    text = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode(), np.uint8)
    rows, length = BATCH.shape
    passages = np.lib.stride_tricks.sliding_window_view(text, length)
    rng = np.random.default_rng(seed)
    while True:
        yield passages[rng.integers(len(passages), size=rows)].astype(BATCH.dtype)
