"""Our routes under a plain `jit`, where an array's present spec is not known until XLA partitions the program."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
from jax.sharding import NamedSharding

from autopar.graph.importing import LEFT_TO_THE_PLANNER
from autopar.mesh.dist_spec import DistSpec, layout_of
from autopar.mesh.least_peak import least_peak_route
from autopar.runtime.moves import follow_route
from autopar.runtime.transfers import on_bits


def move_under_jit(array: Any, target: NamedSharding) -> Any:
    """The identity. The caller must constrain its result to `target`."""
    aval = jax.typeof(array)
    if (
        not aval.ndim
        or not aval.size
        or target.mesh.size == 1
        or jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
    ):
        return array
    return _mover(target, aval.ndim)(array)


@lru_cache(maxsize=1024)
def _mover(target: NamedSharding, ndim: int) -> Callable[[Any], Any]:
    from jax.experimental.custom_partitioning import custom_partitioning  # slow to import, and rarely needed

    def partition(mesh: Any, operands: Any, result: Any) -> Any:
        (operand,) = operands
        source, goal = operand.sharding, NamedSharding(mesh, target.spec)
        if not isinstance(source, NamedSharding) or dict(mesh.shape) != dict(target.mesh.shape):
            return mesh, lambda block: block, result.sharding, (result.sharding,)  # XLA finds its own way
        before, after = (DistSpec.from_sharding(sharding, ndim) for sharding in (source, goal))
        route = least_peak_route(operand.shape, after.mesh.shape, layout_of(before), layout_of(after))
        return mesh, on_bits(lambda block: follow_route(block, route, after.mesh)), goal, (source,)

    routed: Any = custom_partitioning(lambda array: array)
    # No factor is shared, so neither side's sharding spreads to the other.
    sides = (" ".join(f"{side}{dim}" for dim in range(ndim)) for side in "ab")
    routed.def_partition(partition, sharding_rule=" -> ".join(sides))

    # Mapped values and tangents pass by, and are left to the constraint.
    mappable = jax.custom_batching.custom_vmap(lambda array: routed(array))
    mappable.def_vmap(lambda size, mapped, array: (array, mapped[0]))
    differentiable = jax.custom_jvp(lambda array: mappable(array))
    differentiable.defjvp(lambda primals, tangents: (differentiable(*primals), tangents[0]))

    def move(array: Any) -> Any:
        return differentiable(array)

    move.__name__ = LEFT_TO_THE_PLANNER
    return jax.jit(move)
