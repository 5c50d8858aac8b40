"""The published models that the command line knows by name."""

from autopar.models import gpt2, llama


def _llama3(*, layers: int, width: int, hidden: int, heads: int) -> llama.Config:
    return llama.Config(
        vocab_size=128_256,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        rope_theta=500_000.0,
    )


CONFIGS: dict[str, gpt2.Config | llama.Config] = {
    "gpt2": gpt2.Config(),
    "gpt2-medium": gpt2.Config(n_layer=24, n_embd=1024, n_head=16),
    "gpt2-large": gpt2.Config(n_layer=36, n_embd=1280, n_head=20),
    "gpt2-xl": gpt2.Config(n_layer=48, n_embd=1600, n_head=25),
    "llama3-8b": _llama3(layers=32, width=4096, hidden=14_336, heads=32),
    "llama3-70b": _llama3(layers=80, width=8192, hidden=28_672, heads=64),
    "llama3-405b": _llama3(layers=126, width=16_384, hidden=53_248, heads=128),
}
