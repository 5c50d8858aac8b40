"""The public entry points, which wire up the packages below."""
