"""Train an Equinox model, whose leaves include functions and Python numbers, on all devices.

    pip install -e ".[examples]"
    python examples/train_equinox.py

The steps are what you would give to `eqx.filter_jit`; the model needs no `eqx.partition`. With no accelerator, 8 CPU
devices are emulated.
"""

import equinox as eqx
import jax
import numpy as np
import optax

import autopar as ap

LENGTH, VOCAB = 16, 32
OPTIMIZER = optax.adamw(3e-3)


class Tagger(eqx.Module):
    embed: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    dropout: eqx.nn.Dropout  # its rate and its `inference` flag are leaves
    mlp: eqx.nn.MLP  # and so is its activation function

    def __init__(self, width: int, key: jax.Array) -> None:
        keys = jax.random.split(key, 3)
        self.embed = eqx.nn.Embedding(VOCAB, width, key=keys[0])
        self.attention = eqx.nn.MultiheadAttention(4, width, key=keys[1])
        self.dropout = eqx.nn.Dropout(0.1)
        self.mlp = eqx.nn.MLP(width, VOCAB, 4 * width, depth=1, activation=jax.nn.gelu, key=keys[2])

    def __call__(self, tokens, key=None):
        x = jax.vmap(self.embed)(tokens)
        return jax.vmap(self.mlp)(self.dropout(x + self.attention(x, x, x), key=key))


def create(key: jax.Array, width: int) -> tuple[Tagger, optax.OptState]:
    model = Tagger(width, key)
    return model, OPTIMIZER.init(eqx.filter(model, eqx.is_array))


def train_step(model, opt_state, key, batch):
    def loss_fn(model):
        logits = jax.vmap(model)(batch["tokens"], jax.random.split(key, len(batch["tokens"])))
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["tags"]).mean()

    loss, grads = eqx.filter_value_and_grad(loss_fn)(model)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), opt_state, loss


def accuracy(model, batch):
    return (jax.vmap(model)(batch["tokens"]).argmax(-1) == batch["tags"]).mean()


def make_batch(seed: int, size: int) -> dict[str, np.ndarray]:
    tokens = np.random.default_rng(seed).integers(VOCAB, size=(size, LENGTH), dtype=np.int32)
    return {"tokens": tokens, "tags": (tokens + 1) % VOCAB}


def main(width: int = 256, batch_size: int = 64, steps: int = 10) -> None:
    key = jax.random.key(0)
    # Planning needs only shapes, and `init` then makes each weight directly in its shards.
    shapes = eqx.filter_eval_shape(create, key, width)
    plan = ap.plan(train_step, *shapes, key, make_batch(0, batch_size), donate_argnums=(0, 1))
    print(plan.explain())
    model, opt_state = plan.init(create, key, width)
    for step in range(steps):
        model, opt_state, loss = plan(model, opt_state, jax.random.fold_in(key, step), make_batch(step, batch_size))
        print(f"step {step}: loss {loss:.4f}")

    evaluate = ap.parallelize(accuracy, mesh=plan.mesh)
    print(f"accuracy: {evaluate(eqx.nn.inference_mode(model), make_batch(steps, batch_size)):.3f}")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    main()
