"""Train a Flax NNX model, with batch statistics and dropout, on all devices.

    pip install -e ".[examples]"
    python examples/train_flax_nnx.py

The step is what you would give to `nnx.jit`, except that it returns the model and the optimizer that it updates.
With no accelerator, 8 CPU devices are emulated.
"""

import jax
import numpy as np
import optax
from flax import nnx

import autopar as ap

FEATURES, CLASSES = 64, 8


class Classifier(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(FEATURES, width, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.5, rngs=rngs)
        self.hidden = nnx.Linear(width, width, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(width, CLASSES, rngs=rngs)

    def __call__(self, x):
        x = nnx.gelu(self.norm(self.embed(x)))
        return self.head(self.dropout(nnx.gelu(self.hidden(x))))


def create(width: int) -> tuple[Classifier, nnx.Optimizer]:
    model = Classifier(width, nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)


def train_step(model, optimizer, batch):
    def loss_fn(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["label"]).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return model, optimizer, loss


def accuracy(model, batch):
    return (model(batch["x"]).argmax(-1) == batch["label"]).mean()


def make_batch(seed: int, size: int) -> dict[str, np.ndarray]:
    x = np.random.default_rng(seed).standard_normal((size, FEATURES), np.float32)
    return {"x": x, "label": x[:, :CLASSES].argmax(-1).astype(np.int32)}


def main(width: int = 1024, batch_size: int = 512, steps: int = 30) -> None:
    # Planning needs only shapes, and `init` then makes each weight directly in its shards.
    shapes = jax.eval_shape(lambda: create(width))
    plan = ap.plan(train_step, *shapes, make_batch(0, batch_size), donate_argnums=(0, 1))
    print(plan.explain())
    model, optimizer = plan.init(create, width)
    for step in range(steps):
        model, optimizer, loss = plan(model, optimizer, make_batch(step, batch_size))
        print(f"step {step}: loss {loss:.4f}")

    model.eval()
    print(f"accuracy: {ap.parallelize(accuracy, mesh=plan.mesh)(model, make_batch(steps, batch_size)):.3f}")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    main()
