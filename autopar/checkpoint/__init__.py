"""Saving any pytree from any mesh, and loading it onto any other."""

__all__: list[str] = []
