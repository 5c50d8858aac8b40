"""Meshes, specs, block arithmetic and routes between specs. None of it needs devices."""
