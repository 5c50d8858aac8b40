"""A language model as the parts of its training: loss, parameters and optimizer, and the step that joins them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, final

import jax
import numpy as np
import optax

from autopar.models import gpt2, llama

_OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))


@final
@dataclass(frozen=True)
class Model:
    """What a step, or a pipeline, is built from.

    Attributes:
        init: Draws the parameters from a PRNG key.
        loss_fn: `loss_fn(params, batch)`, a mean over a batch of any size.
        context_length: The longest sequence that the model was made for.
    """

    init: Callable[[jax.Array], Any]
    loss_fn: Callable[[Any, jax.Array], jax.Array]
    context_length: int
    optimizer: optax.GradientTransformation = _OPTIMIZER

    @classmethod
    def of(cls, config: gpt2.Config | llama.Config) -> "Model":
        if isinstance(config, gpt2.Config):
            return cls(partial(gpt2.init, config), partial(gpt2.loss, config), config.n_positions)
        return cls(partial(llama.init, config), partial(llama.loss, config), config.max_position_embeddings)

    @cached_property
    def params(self) -> Any:
        """As ShapeDtypeStructs."""
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    @property
    def opt_state(self) -> Any:
        """As ShapeDtypeStructs."""
        return jax.eval_shape(self.optimizer.init, self.params)

    @property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.params))

    @staticmethod
    def batch(sequences: int, length: int) -> jax.ShapeDtypeStruct:
        """Rows of tokens, each with one more than `length`: the target of its last position."""
        return jax.ShapeDtypeStruct((sequences, length + 1), np.int32)

    @staticmethod
    def sizes_of(batch: jax.ShapeDtypeStruct) -> tuple[int, int]:
        """The `sequences` and `length` that `batch` was made with."""
        return batch.shape[0], batch.shape[1] - 1

    def train_step(self, params: Any, opt_state: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, grads = jax.value_and_grad(self.loss_fn)(params, batch)
        updates, opt_state = self.optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss
