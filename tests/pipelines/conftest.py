import jax
import pytest


@pytest.fixture(autouse=True, scope="package")
def quick_compiles():
    """A pipeline has many programs, and LLVM's optimisations would take two thirds of these tests' time."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
