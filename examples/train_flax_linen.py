"""Train a Flax Linen network, with a `TrainState`, batch statistics and dropout, on all devices.

    pip install -e ".[examples]"
    python examples/train_flax_linen.py

The steps are what you would give to `jax.jit`. Batch statistics are those of the whole batch, however it is split, so
`BatchNorm` needs no `axis_name`. With no accelerator, 8 CPU devices are emulated.
"""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training import train_state

import autopar as ap

SIDE, CLASSES = 8, 4


class ConvNet(nn.Module):
    width: int

    @nn.compact
    def __call__(self, images, training: bool):
        x = images
        for _ in range(2):
            x = nn.Conv(self.width, (3, 3), use_bias=False)(x)
            x = nn.gelu(nn.BatchNorm(use_running_average=not training, momentum=0.5)(x))
        return nn.Dense(CLASSES)(nn.Dropout(0.1, deterministic=not training)(x.mean((1, 2))))


class TrainState(train_state.TrainState):
    batch_stats: Any
    key: jax.Array


def create(key: jax.Array, width: int) -> TrainState:
    model = ConvNet(width)
    weights_key, dropout_key = jax.random.split(key)
    variables = model.init(weights_key, np.zeros((1, SIDE, SIDE, CLASSES), np.float32), training=False)
    return TrainState.create(apply_fn=model.apply, tx=optax.adamw(1e-2), key=dropout_key, **variables)


def train_step(state, batch):
    def loss_fn(params):
        logits, changed = state.apply_fn(
            {"params": params, "batch_stats": state.batch_stats},
            batch["image"],
            training=True,
            mutable="batch_stats",
            rngs={"dropout": jax.random.fold_in(state.key, state.step)},
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean(), changed

    (loss, changed), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, batch_stats=changed["batch_stats"]), loss


def accuracy(state, batch):
    logits = state.apply_fn({"params": state.params, "batch_stats": state.batch_stats}, batch["image"], training=False)
    return (logits.argmax(-1) == batch["label"]).mean()


def make_batch(seed: int, size: int) -> dict[str, np.ndarray]:
    """Each image is labelled with its brightest channel."""
    images = np.random.default_rng(seed).standard_normal((size, SIDE, SIDE, CLASSES), np.float32)
    return {"image": images, "label": images.mean((1, 2)).argmax(-1).astype(np.int32)}


def main(width: int = 64, batch_size: int = 256, steps: int = 30) -> None:
    step_fn = ap.parallelize(train_step, donate_argnums=0)
    state = create(jax.random.key(0), width)
    plan = step_fn.plan(state, make_batch(0, batch_size))
    print(plan.explain())
    for step in range(steps):
        state, loss = step_fn(state, make_batch(step, batch_size))
        print(f"step {step}: loss {loss:.4f}")

    # Pinned to the specs of training, the state need not move to be evaluated.
    evaluate = ap.parallelize(accuracy, in_specs=(plan.in_specs[0], None))
    print(f"accuracy: {evaluate(state, make_batch(steps, batch_size)):.3f}")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    main()
