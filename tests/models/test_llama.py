import json
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from autopar.cli.config_file import read_config
from autopar.errors import AutoparError
from autopar.models import llama
from tests.models import numpy_llama
from tests.models.numpy_llama import TINY

TOKENS = np.random.default_rng(1).integers(TINY["vocab_size"], size=(3, 11), dtype=np.int32)


def params_from(config, checkpoint):
    """Takes each tensor exactly once, by its name, and in the shape that `init` gives."""
    left = {name.removeprefix("model."): tensor for name, tensor in checkpoint.items()}

    def take(path, leaf):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name.startswith("layers."):
            tensor = np.stack([left.pop(name.replace(".", f".{i}.", 1)) for i in range(config.num_hidden_layers)])
        else:
            tensor = left.pop(name)
        assert tensor.shape == leaf.shape
        return tensor.astype(leaf.dtype)

    params = jax.tree.map_with_path(take, jax.eval_shape(partial(llama.init, config), jax.random.key(0)))
    assert not left
    return params


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_key_value_heads": None, "tie_word_embeddings": True, "mlp_bias": True},
        {"num_key_value_heads": 1, "head_dim": 12, "attention_bias": True},
    ],
    ids=["grouped heads", "tied, with MLP biases", "wide heads, with attention biases"],
)
def test_it_computes_what_numpy_does_from_a_checkpoint(changes):
    sizes = TINY | changes
    config, checkpoint = llama.Config(**sizes), numpy_llama.random_checkpoint(sizes)
    logits = jax.jit(partial(llama.logits, config, dtype=np.float32))(params_from(config, checkpoint), TOKENS)
    np.testing.assert_allclose(logits, numpy_llama.logits(sizes, checkpoint, TOKENS), atol=5e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
def test_the_loss_is_numpys(dtype, tolerance):
    config, checkpoint = llama.Config(**TINY), numpy_llama.random_checkpoint(TINY)
    loss = jax.jit(partial(llama.loss, config, dtype=dtype))(params_from(config, checkpoint), TOKENS)
    assert float(loss) == pytest.approx(numpy_llama.loss(TINY, checkpoint, TOKENS), rel=tolerance)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 50}, "hidden_size is 50, but must be a multiple of num_attention_heads, which is 6"),
        ({"num_key_value_heads": 4}, "num_attention_heads is 6, but must be a multiple of num_key_value_heads"),
        ({"head_dim": 7}, "rotary positions need an even number"),
        ({"vocab_size": 0, "num_hidden_layers": 2.0}, "(?s)vocab_size is 0.*num_hidden_layers is 2.0"),
    ],
)
def test_bad_sizes_are_named(changes, message):
    with pytest.raises(AutoparError, match=message):
        llama.Config(**TINY | changes)


@pytest.mark.slow
def test_pretrained_weights_map_by_name_and_know_english():
    download = partial(hf_hub_download, "HuggingFaceTB/SmolLM2-135M-Instruct")
    config = read_config(Path(download("config.json")))
    vocabulary = json.loads(Path(download("tokenizer.json")).read_text(encoding="utf-8"))["model"]["vocab"]
    words = "The ĠPresident Ġof Ġthe ĠUnited ĠStates Ġof ĠAmerica"
    tokens = np.array([[vocabulary[word] for word in words.split()]], np.int32)

    logits = jax.jit(partial(llama.logits, config))(
        params_from(config, load_file(download("model.safetensors"))), tokens
    )
    assert logits[0, 4].argmax() == vocabulary["ĠStates"]
    assert logits[0, 6].argmax() == vocabulary["ĠAmerica"]
