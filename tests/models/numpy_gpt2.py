"""GPT-2 in float64 NumPy, one position and one head at a time, on the tensors of a Hugging Face checkpoint."""

import numpy as np

TINY = {"vocab_size": 256, "n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 4, "layer_norm_epsilon": 1e-3}


def random_checkpoint(config):
    """Every tensor is random, biases and scales too, so that leaving one out or swapping two shows."""
    width = config["n_embd"]
    hidden = config.get("n_inner") or 4 * width
    layers = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, hidden),
        "mlp.c_proj": (hidden, width),
    }
    modules = {f"h.{i}.{name}": shape for i in range(config["n_layer"]) for name, shape in layers.items()}
    shapes = {"wte.weight": (config["vocab_size"], width), "wpe.weight": (config["n_positions"], width)}
    for name, shape in (modules | {"ln_f": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(float("ln_" in name and "weight" in name), 0.15, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def logits(config, checkpoint, tokens):
    tensors = {name: tensor.astype(np.float64) for name, tensor in checkpoint.items()}
    return np.stack([_row_logits(config, tensors, row) for row in tokens])


def loss(config, checkpoint, tokens):
    probabilities = _softmax(logits(config, checkpoint, tokens[:, :-1]))
    return -np.log(np.take_along_axis(probabilities, tokens[:, 1:, None], -1)).mean()


def _row_logits(config, tensors, row):
    def norm(name, x):
        x = (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + config["layer_norm_epsilon"])
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def linear(name, x):
        return x.dot(tensors[f"{name}.weight"]) + tensors[f"{name}.bias"]

    x = tensors["wte.weight"][row] + tensors["wpe.weight"][: len(row)]
    for i in range(config["n_layer"]):
        fused = linear(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", x)).reshape(len(row), 3, config["n_head"], -1)
        mixed = np.zeros_like(fused[:, 0])
        for position, head in np.ndindex(mixed.shape[:2]):
            query, (keys, values) = fused[position, 0, head], fused[: position + 1, 1:, head].swapaxes(0, 1)
            mixed[position, head] = _softmax(keys.dot(query) / np.sqrt(len(query))).dot(values)
        x = x + linear(f"h.{i}.attn.c_proj", mixed.reshape(x.shape))
        u = linear(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", x))
        x = x + linear(f"h.{i}.mlp.c_proj", u / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3))))
    return norm("ln_f", x).dot(tensors["wte.weight"].T)


def _softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)
