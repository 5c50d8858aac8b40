"""Moves an array between meshes that no route joins, without going through the host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from autopar.mesh.layout import Shape

_Corner = tuple[int, ...]


def transfer(array: jax.Array, target: NamedSharding) -> jax.Array:
    """The result shares no memory with `array`. Every process that has a device in either mesh must call it."""
    is_local = array.is_fully_addressable and target.is_fully_addressable
    blocks = _by_pieces(array, target) if is_local else _round_a_ring(array, target)
    return jax.make_array_from_single_device_arrays(array.shape, target, blocks, dtype=array.dtype)


def on_bits(move: Callable[..., Any]) -> Callable[..., Any]:
    """`move`, with narrow floats as integers. XLA:CPU widens them even to copy them, which changes the bits of NaNs."""

    def moved(*blocks: Any) -> Any:
        dtype = blocks[0].dtype
        if not jnp.issubdtype(dtype, jnp.floating) or (bits := jnp.finfo(dtype).bits) not in (8, 16):
            return move(*blocks)
        return lax.bitcast_convert_type(move(*(lax.bitcast_convert_type(b, f"uint{bits}") for b in blocks)), dtype)

    return moved


@partial(jax.jit, static_argnums=2)
def _cut(block: jax.Array, start: list[int], shape: Shape) -> jax.Array:
    return on_bits(lambda bits: lax.dynamic_slice(bits, start, shape))(block)


@partial(jax.jit, static_argnums=1)
def _join(pieces: list[jax.Array], dim: int) -> jax.Array:
    return on_bits(lambda *bits: lax.concatenate(bits, dim))(*pieces)


def _corners(sharding: Any, shape: Shape) -> dict[Any, _Corner]:
    return {device: tuple(s.start or 0 for s in index) for device, index in sharding.devices_indices_map(shape).items()}


def _by_pieces(array: jax.Array, target: NamedSharding) -> list[jax.Array]:
    """Each device is sent just the parts of blocks that it needs, from a replica of its own if it has one."""
    old, new = array.sharding.shard_shape(array.shape), target.shard_shape(array.shape)
    holders: dict[_Corner, dict[Any, jax.Array]] = defaultdict(dict)
    for shard in array.addressable_shards:
        holders[tuple(s.start or 0 for s in shard.index)][shard.device] = shard.data
    blocks = []
    for turn, (device, corner) in enumerate(_corners(target, array.shape).items()):
        starts = [range(at - at % size, at + length, size) for at, length, size in zip(corner, new, old, strict=True)]
        pieces = []
        for origin in product(*starts):
            replicas = holders[origin]
            data = replicas[device] if device in replicas else list(replicas.values())[turn % len(replicas)]
            low, high = np.subtract(corner, origin).clip(0), np.minimum(np.subtract(corner, origin) + new, old)
            shape = tuple((high - low).tolist())
            piece = data if shape == old else _cut(data, low.tolist(), shape)
            pieces.append(jax.device_put(piece, device, may_alias=False))
        for dim in reversed(range(array.ndim)):
            if (run := len(starts[dim])) > 1:
                pieces = [_join(pieces[i : i + run], dim) for i in range(0, len(pieces), run)]
        blocks += pieces
    return blocks


def _round_a_ring(array: jax.Array, target: NamedSharding) -> list[jax.Array]:
    """Across processes only collectives move data, so every block visits every device, which keeps what it needs."""
    old, new = array.sharding.shard_shape(array.shape), target.shard_shape(array.shape)
    held, wanted = _corners(array.sharding, array.shape), _corners(target, array.shape)
    devices = sorted({*held, *wanted}, key=lambda device: device.id)
    count, mesh = len(devices), Mesh(np.array(devices), ("ring",))
    sources, goals = (np.array([side.get(d, (0,) * array.ndim) for d in devices], np.int32) for side in (held, wanted))
    has_data = np.array([device in held for device in devices])

    @on_bits
    def visit(stack: jax.Array) -> jax.Array:
        me = lax.axis_index("ring")

        def step(turn: Any, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            block, result = state
            owner = (me - turn) % count
            shift, inside, part = (
                jnp.asarray(goals)[me] - jnp.asarray(sources)[owner],
                jnp.asarray(has_data)[owner],
                block,
            )
            for dim in np.argsort(np.divide(new, old)).tolist():  # shrink before growing
                places = jnp.arange(new[dim]) + shift[dim]
                inside &= lax.broadcast_in_dim((places >= 0) & (places < old[dim]), new, (dim,))
                part = jnp.take(part, places, axis=dim, mode="clip")
            passed = lax.ppermute(block, "ring", [(i, (i + 1) % count) for i in range(count)])
            return passed, jnp.where(inside, part, result)

        return lax.fori_loop(0, count, step, (stack[0], jnp.zeros(new, stack.dtype)))[1][None]

    spread = PartitionSpec("ring")
    own = {shard.device: shard.data[None] for shard in array.addressable_shards}
    here = [device for device in devices if device.process_index == jax.process_index()]
    blocks = [own[d] if d in own else jnp.zeros((1, *old), array.dtype, device=d) for d in here]
    stack = jax.make_array_from_single_device_arrays((count, *old), NamedSharding(mesh, spread), blocks)
    results = jax.jit(jax.shard_map(visit, mesh=mesh, in_specs=spread, out_specs=spread, check_vma=False))(stack)
    return [shard.data[0] for shard in results.addressable_shards if shard.device in wanted]
