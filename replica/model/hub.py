"""Reads a Llama from a folder in Hugging Face's layout, downloading the folder if given an id.

Only JSON, safetensors and a sandboxed template are read, so a model cannot run code. A model that
would need something that `llama.py` does not compute is refused rather than run wrongly.
"""

import math
from pathlib import Path
from typing import Any, Literal

import msgspec
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from replica.errors import StartupError
from replica.model.checkpoint import Checkpoint, Shape, rope_frequencies
from replica.model.tokenizer import HubTokenizer


class Rope(msgspec.Struct):
    rope_type: Literal["default", "linear", "llama3"] | None = None
    type: Literal["default", "linear", "llama3"] = "default"  # the older name of `rope_type`
    rope_theta: float | None = None
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


class GenerationConfig(msgspec.Struct, kw_only=True):
    eos_token_id: int | list[int] | None = None

    @property
    def stop_tokens(self) -> frozenset[int]:
        ids = self.eos_token_id
        return frozenset([ids] if isinstance(ids, int) else ids or [])


class Family(msgspec.Struct):
    model_type: str


class Config(GenerationConfig):
    """`config.json`, with the defaults of transformers' `LlamaConfig`."""

    vocab_size: int
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: Literal["silu"] = "silu"
    tie_word_embeddings: bool = False
    rope_theta: float = 10_000.0
    rope_scaling: Rope | None = None  # written by transformers 4
    rope_parameters: Rope | None = None  # and by transformers 5

    @property
    def shape(self) -> Shape:
        return Shape(
            vocabulary=self.vocab_size,
            layers=self.num_hidden_layers,
            width=self.hidden_size,
            ffn_width=self.intermediate_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_width=self.head_dim or self.hidden_size // self.num_attention_heads,
            context=self.max_position_embeddings,
            norm_epsilon=self.rms_norm_eps,
        )

    @property
    def frequencies(self) -> Tensor:
        rope = self.rope_parameters or self.rope_scaling or Rope()
        plain = rope_frequencies(self.shape.head_width, rope.rope_theta or self.rope_theta)
        match rope.rope_type or rope.type:
            case "linear":
                return plain / rope.factor
            case "llama3":  # slow dimensions are stretched, fast ones kept, those between blended
                turns = plain * rope.original_max_position_embeddings / math.tau
                low, high = rope.low_freq_factor, rope.high_freq_factor
                return (plain / rope.factor).lerp(plain, ((turns - low) / (high - low)).clamp(0, 1))
            case _:
                return plain


def checkpoint(model: str) -> Checkpoint:
    try:
        # The small files first, so that an unsuitable model is refused before its weights come.
        folder = _fetch(model, "*.json", "*.jinja")
        if (family := _json(folder / "config.json", Family).model_type) != "llama":
            raise ValueError(f"its model_type is {family!r}, and only 'llama' is supported")
        config = _json(folder / "config.json", Config)
        stop_tokens = config.stop_tokens
        if (generation := folder / "generation_config.json").exists():
            stop_tokens |= _json(generation, GenerationConfig).stop_tokens
        settings = _json(folder / "tokenizer_config.json", dict[str, Any])
        tokenizer = HubTokenizer(folder, settings, stop_tokens)
        weights = _weights(_fetch(model, "model*.safetensors"), config)
    except (OSError, ValueError, SafetensorError) as error:
        raise StartupError(f"cannot load the model {model}: {error}") from None
    return Checkpoint(config.shape, weights, config.frequencies, tokenizer)


def _fetch(model: str, *patterns: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns)))
    except HFValidationError:
        raise ValueError("it is not a folder or a Hugging Face id") from None


def _json[Content](path: Path, kind: type[Content]) -> Content:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=kind)
    except msgspec.DecodeError as error:
        raise ValueError(f"{path.name}: {error}") from None


def _weights(folder: Path, config: Config) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for shard in folder.glob("model*.safetensors"):
        weights |= load_file(shard)
    if config.tie_word_embeddings and "model.embed_tokens.weight" in weights:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    for name, size in config.shape.weights():
        if name not in weights or weights[name].shape != size:
            raise ValueError(f"model*.safetensors has no {name} of size {size}")
    for name in weights:
        if name.endswith(".bias") or "scale" in name:
            raise ValueError(f"it has {name}: biases and quantisation are not supported")
    return weights
