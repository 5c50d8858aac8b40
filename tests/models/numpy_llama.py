"""Llama in float64 NumPy, one position and one head at a time, on the tensors of a Hugging Face checkpoint."""

import numpy as np

TINY = {
    "vocab_size": 96,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-3,
    "rope_theta": 50.0,
}


def random_checkpoint(config):
    """Every tensor is random, biases and scales too, so that leaving one out or swapping two shows."""
    width, hidden = config["hidden_size"], config["intermediate_size"]
    queries, shared, size = _heads(config)
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries * size, width),
        "self_attn.k_proj": (shared * size, width),
        "self_attn.v_proj": (shared * size, width),
        "self_attn.o_proj": (width, queries * size),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    for i in range(config["num_hidden_layers"]):
        for name, shape in layer.items():
            shapes[f"model.layers.{i}.{name}.weight"] = shape
            if len(shape) == 2 and config.get("mlp_bias" if "mlp" in name else "attention_bias"):
                shapes[f"model.layers.{i}.{name}.bias"] = shape[:1]
    rng = np.random.default_rng(0)
    return {name: rng.normal(float("norm" in name), 0.2, shape).astype(np.float32) for name, shape in shapes.items()}


def logits(config, checkpoint, tokens):
    tensors = {name: tensor.astype(np.float64) for name, tensor in checkpoint.items()}
    return np.stack([_row_logits(config, tensors, row) for row in tokens])


def loss(config, checkpoint, tokens):
    scores = logits(config, checkpoint, tokens[:, :-1])
    return (np.logaddexp.reduce(scores, -1) - np.take_along_axis(scores, tokens[:, 1:, None], -1)[..., 0]).mean()


def _heads(config):
    queries = config["num_attention_heads"]
    size = config.get("head_dim") or config["hidden_size"] // queries
    return queries, config.get("num_key_value_heads") or queries, size


def _row_logits(config, tensors, row):
    queries, shared, size = _heads(config)

    def norm(name, x):
        return x / np.sqrt((x * x).mean(1)[:, None] + config["rms_norm_eps"]) * tensors[f"{name}.weight"]

    def linear(name, x):
        return x.dot(tensors[f"{name}.weight"].T) + tensors.get(f"{name}.bias", 0)

    def turned(x):
        """A head's two halves as complex numbers, each turned by an angle in proportion to its position."""
        angles = np.outer(np.arange(len(row)), 1 / config["rope_theta"] ** (np.arange(0, size, 2) / size))
        return (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)[:, None]

    x = tensors["model.embed_tokens.weight"][row]
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        u = norm(f"{layer}.input_layernorm", x)
        q, k, v = (linear(f"{layer}.self_attn.{part}_proj", u).reshape(len(row), -1, size) for part in "qkv")
        q, k, mixed = turned(q), turned(k), np.zeros((len(row), queries, size))
        for position, head in np.ndindex(len(row), queries):
            past = slice(position + 1), head // (queries // shared)
            scores = k[past].conj().dot(q[position, head]).real / np.sqrt(size)
            mixed[position, head] = np.exp(scores - np.logaddexp.reduce(scores)).dot(v[past])
        x = x + linear(f"{layer}.self_attn.o_proj", mixed.reshape(len(row), -1))
        u = norm(f"{layer}.post_attention_layernorm", x)
        gate = linear(f"{layer}.mlp.gate_proj", u)
        x = x + linear(f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * linear(f"{layer}.mlp.up_proj", u))
    return linear("lm_head" if "lm_head.weight" in tensors else "model.embed_tokens", norm("model.norm", x))
