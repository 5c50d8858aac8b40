"""Every test runs on 8 emulated CPU devices, and draws the same examples each time."""

import os

import jax
from hypothesis import HealthCheck, settings

# With fewer threads than this, a loop of collectives can deadlock on a machine with few cores.
os.environ.setdefault("PJRT_NPROC", "32")
# Compiling is most of the tests' time. This turns off only LLVM's optimisations, here and in child processes.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")
