"""Reads the `config.json` of a BERT, DistilBERT or GPT-2 model."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path

from cntk_layers import ops
from cntk_layers.formats.errors import attribute_errors_to_file
from cntk_layers.graph import Function

_MAX_CONFIG_BYTES, _MAX_BLOCK_COUNT = 2**24, 1000

_ACTIVATIONS: dict[str, Callable[..., Function]] = {
    "gelu": ops.gelu,
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), functools.partial(ops.gelu, approximate=True)),
    **dict.fromkeys(("silu", "swish"), ops.silu),
    "relu": ops.relu,
    "tanh": ops.tanh,
}
#: Options that would change what a model computes, and the one value of each that is implemented.
_FIXED_OPTIONS = {
    "position_embedding_type": "absolute",
    "add_cross_attention": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "auto_map": None,
    "quantization_config": None,
}


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    model_type: str
    vocabulary_size: int
    max_length: int
    width: int
    hidden_width: int
    block_count: int
    head_count: int
    activation: Callable[..., Function]
    epsilon: float
    dropout_rate: float
    has_tied_output: bool = False

    @property
    def is_decoder(self) -> bool:
        return self.model_type == "gpt2"


@dataclasses.dataclass(frozen=True)
class _Fields:
    """The keys of a configuration. A missing one has the default that the hub's format gives it."""

    values: Mapping[str, object]

    def read_size(self, key: str, default: int) -> int:
        value = self.values.get(key)
        if value is None:
            return default
        if not isinstance(value, (int, float)) or isinstance(value, bool) or value < 1 or not value.is_integer():
            raise ValueError(f"its {key} must be a positive integer, got {value!r:.80}")
        return int(value)

    def read_fraction(self, key: str, default: float) -> float:
        value = self.values.get(key, default)
        if not isinstance(value, (int, float)) or not 0 <= value < 1:
            raise ValueError(f"its {key} must be a number from 0 to below 1, got {value!r:.80}")
        return value

    def read_activation(self, key: str, default: str) -> Callable[..., Function]:
        name = self.values.get(key, default)
        if not isinstance(name, str) or name not in _ACTIVATIONS:
            raise ValueError(f"its {key} {name!r:.80} is not supported; these are: {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    def require_value(self, key: str, expected: object) -> None:
        if self.values.get(key, expected) != expected:
            raise ValueError(f"{key}={self.values[key]!r:.80} is not supported")


def _parse_bert(fields: _Fields) -> TransformerConfig:
    fields.require_value("is_decoder", False)
    return TransformerConfig(
        "bert",
        vocabulary_size=fields.read_size("vocab_size", 30522),
        max_length=fields.read_size("max_position_embeddings", 512),
        width=fields.read_size("hidden_size", 768),
        hidden_width=fields.read_size("intermediate_size", 3072),
        block_count=fields.read_size("num_hidden_layers", 12),
        head_count=fields.read_size("num_attention_heads", 12),
        activation=fields.read_activation("hidden_act", "gelu"),
        epsilon=fields.read_fraction("layer_norm_eps", 1e-12),
        dropout_rate=fields.read_fraction("hidden_dropout_prob", 0.1),
    )


def _parse_distilbert(fields: _Fields) -> TransformerConfig:
    return TransformerConfig(
        "distilbert",
        vocabulary_size=fields.read_size("vocab_size", 30522),
        max_length=fields.read_size("max_position_embeddings", 512),
        width=fields.read_size("dim", 768),
        hidden_width=fields.read_size("hidden_dim", 3072),
        block_count=fields.read_size("n_layers", 6),
        head_count=fields.read_size("n_heads", 12),
        activation=fields.read_activation("activation", "gelu"),
        epsilon=1e-12,
        dropout_rate=fields.read_fraction("dropout", 0.1),
    )


def _parse_gpt2(fields: _Fields) -> TransformerConfig:
    width = fields.read_size("n_embd", 768)
    return TransformerConfig(
        "gpt2",
        vocabulary_size=fields.read_size("vocab_size", 50257),
        max_length=fields.read_size("n_positions", 1024),
        width=width,
        hidden_width=fields.read_size("n_inner", 4 * width),
        block_count=fields.read_size("n_layer", 12),
        head_count=fields.read_size("n_head", 12),
        activation=fields.read_activation("activation_function", "gelu_new"),
        epsilon=fields.read_fraction("layer_norm_epsilon", 1e-5),
        dropout_rate=fields.read_fraction("resid_pdrop", 0.1),
        has_tied_output=bool(fields.values.get("tie_word_embeddings", True)),
    )


_PARSERS = {"bert": _parse_bert, "distilbert": _parse_distilbert, "gpt2": _parse_gpt2}


def read_config(path: Path) -> TransformerConfig:
    with attribute_errors_to_file(path):
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than {_MAX_CONFIG_BYTES // 2**20} MiB")
        values = json.loads(path.read_bytes())
        if not isinstance(values, dict) or not isinstance(model_type := values.get("model_type"), str):
            raise ValueError("it has no model_type")
        if model_type not in _PARSERS:
            raise ValueError(f"the architecture {model_type!r:.80} is not supported; these are: {', '.join(_PARSERS)}")
        fields = _Fields(values)
        for key, expected in _FIXED_OPTIONS.items():
            fields.require_value(key, expected)
        config = _PARSERS[model_type](fields)
        if config.width % config.head_count:
            raise ValueError(f"its {config.head_count} attention heads do not divide its width of {config.width}")
        if config.block_count > _MAX_BLOCK_COUNT:
            raise ValueError(f"it has {config.block_count} layers, and the limit is {_MAX_BLOCK_COUNT}")
        return config
