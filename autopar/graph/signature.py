"""The structure, shapes and dtypes of the arguments that a function was traced for."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax

from autopar.errors import PlanError, listing
from autopar.graph.ir import describe_array


def leaves_with_paths(tree: Any, root: str = "") -> list[tuple[str, Any]]:
    return [(join_path(root, keys), leaf) for keys, leaf in jax.tree.leaves_with_path(tree)]


def structure_of(tree: Any) -> Any:
    """`jax.tree.structure`, whose declared result type is one that type checkers cannot follow."""
    return jax.tree.structure(tree)


def join_path(root: str, keys: Sequence[Any]) -> str:
    return "/".join(filter(None, (root, jax.tree_util.keystr(tuple(keys), simple=True, separator="/"))))


def abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    """What `jit` would see of a leaf, less its sharding. Raises TypeError if it is no array or scalar."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(leaf.shape, dtype, weak_type=leaf.weak_type)
    aval = jax.typeof(leaf)
    if not isinstance(aval, jax.core.ShapedArray):
        raise TypeError(aval)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def argument_numbers(option: str, numbers: int | Iterable[int] | None, count: int) -> tuple[int, ...]:
    if numbers is None:  # as in jax.jit
        return ()
    listed = list(numbers) if isinstance(numbers, Iterable) else [numbers]
    if bad := [n for n in listed if not isinstance(n, int) or not -count <= n < count]:
        raise PlanError(f"{option} names argument {bad[0]!r}, but there are {count} arguments, numbered from 0")
    return tuple(sorted({n % count for n in listed}))


@dataclass(frozen=True, eq=False)
class Signature:
    names: tuple[str, ...]
    args: tuple[Any, ...]  # trees of ShapeDtypeStructs, and the values of the static arguments
    static: tuple[int, ...]

    @classmethod
    def of(cls, fn: Callable[..., Any], args: Sequence[Any], static_argnums: int | Iterable[int]) -> Signature:
        names, static = _names(fn, len(args)), argument_numbers("static_argnums", static_argnums, len(args))
        problems = [p for i, arg in enumerate(args) if i not in static for p in _non_arrays(arg, names[i])]
        if problems:
            summary = "arguments must be arrays or scalars; name the others in static_argnums, or close over them"
            raise PlanError(listing(summary, problems))
        return cls(names, tuple(a if i in static else jax.tree.map(abstract, a) for i, a in enumerate(args)), static)

    @cached_property
    def dynamic(self) -> tuple[int, ...]:
        return tuple(i for i in range(len(self.args)) if i not in self.static)

    @cached_property
    def leaves(self) -> list[tuple[int, str, jax.ShapeDtypeStruct]]:
        """The argument number, path and type of each leaf."""
        return [(i, *entry) for i in self.dynamic for entry in leaves_with_paths(self.args[i], self.names[i])]

    @cached_property
    def treedef(self) -> Any:
        return jax.tree.structure(self.dynamic_part(self.args))

    def dynamic_part(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(arg for i, arg in enumerate(args) if i not in self.static)

    def unflatten(self, leaves: Iterable[Any], keep_static: bool = True) -> tuple[Any, ...]:
        """All the arguments, from the leaves of the dynamic ones. A static one is its value, or else None."""
        trees = iter(self.treedef.unflatten(leaves))
        return tuple(next(trees) if i in self.dynamic else a if keep_static else None for i, a in enumerate(self.args))

    def differences(self, args: Sequence[Any]) -> list[str]:
        """How `args` differ from the leading arguments of this signature."""
        problems = []
        for i, (name, planned, given) in enumerate(zip(self.names, self.args, args, strict=False)):
            if i not in self.static:
                problems += tree_differences(planned, given, name)
            elif not same_static(planned, given):
                problems.append(f"{name} is static, and was planned as {planned!r} but is {given!r}")
        return problems


def same_static(planned: Any, given: Any) -> bool:
    return planned is given or (type(planned) is type(given) and (planned == given) is True)


def _names(fn: Callable[..., Any], count: int) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    unnamed = (f"arg{i}" for i in range(len(named), count))
    return (*named[:count], *(name + "_" * (name in named) for name in unnamed))


def _non_arrays(tree: Any, root: str) -> list[str]:
    problems = []
    for keys, leaf in jax.tree.leaves_with_path(tree):
        try:
            abstract(leaf)
        except (TypeError, OverflowError):
            problems.append(f"{join_path(root, keys)} is a {type(leaf).__name__} that JAX cannot take as an array")
    return problems


def tree_differences(planned: Any, given: Any, root: str) -> list[str]:
    if problems := _non_arrays(given, root):
        return problems
    old, new = (
        {path: describe_array(leaf.shape, leaf.dtype) for path, leaf in leaves_with_paths(tree, root)}
        for tree in (planned, jax.tree.map(abstract, given))
    )
    problems = [
        f"{path} was planned as {old[path]} but is {new[path]}" for path in old if new.get(path, old[path]) != old[path]
    ]
    problems += [f"{path} is missing" for path in old if path not in new]
    problems += [f"{path} was not planned for" for path in new if path not in old]
    if not problems and (before := structure_of(planned)) != (after := structure_of(given)):
        problems.append(f"{root} was planned with the structure {before} but has {after}")
    return problems
