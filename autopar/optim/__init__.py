"""Optax transformations and helpers for hybrid-parallel training."""

__all__: list[str] = []
