"""Choosing a strategy for every op: by completion from given specs, or by search."""
