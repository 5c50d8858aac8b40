import re
from pathlib import Path

import jax
import numpy as np
import optax

from benchmarks.gradient_sync import report_gradient_sync


def test_the_examples_agree_with_one_device():
    page = (Path(__file__).parents[2] / "docs" / "gradient-sync.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    params, adam = names["params"], names["adam"]
    grads = jax.jit(jax.grad(names["loss_fn"]))(params, names["batch"])
    stepped = jax.jit(lambda: optax.apply_updates(params, adam.update(grads, adam.init(params))[0]))()
    for key in params:
        np.testing.assert_allclose(names["mean_grads"][key], grads[key], rtol=1e-5)
        np.testing.assert_allclose(names["sharded_params"][key], stepped[key], rtol=1e-5)
        np.testing.assert_allclose(names["accumulated_params"][key], stepped[key], rtol=1e-5)
        assert np.ptp(np.asarray(names["copies"][key]), axis=0).max() < 1e-6


def test_the_benchmark_counts_all_reduces(capsys):
    report_gradient_sync([(3, 4, 1)], rounds=1)
    assert "| 3 | 4 | 1 | off | 3 | 1 |" in capsys.readouterr().out
