"""Converts the tensors of a BERT, DistilBERT or GPT-2 checkpoint to the weights of our layers."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from cntk_layers.formats.errors import create_format_error
from cntk_layers.formats.weights import read_safetensors
from cntk_layers.pretrained.transformer_config import TransformerConfig

#: A model with a task head has this before the keys of its base model.
_BASE_PREFIXES = {"bert": "bert.", "distilbert": "distilbert.", "gpt2": "transformer."}
#: For each encoder, the prefix of a block's keys, and the checkpoint's name of each of our layers.
_ENCODER_NAMES = {
    "bert": (
        "encoder.layer",
        {
            "self_attention.query": "attention.self.query",
            "self_attention.key": "attention.self.key",
            "self_attention.value": "attention.self.value",
            "self_attention.merge": "attention.output.dense",
            "self_attention_norm": "attention.output.LayerNorm",
            "widen": "intermediate.dense",
            "narrow": "output.dense",
            "feed_forward_norm": "output.LayerNorm",
        },
    ),
    "distilbert": (
        "transformer.layer",
        {
            "self_attention.query": "attention.q_lin",
            "self_attention.key": "attention.k_lin",
            "self_attention.value": "attention.v_lin",
            "self_attention.merge": "attention.out_lin",
            "self_attention_norm": "sa_layer_norm",
            "widen": "ffn.lin1",
            "narrow": "ffn.lin2",
            "feed_forward_norm": "output_layer_norm",
        },
    ),
}
_DECODER_NAMES = {
    "self_attention.merge": "attn.c_proj",
    "self_attention_norm": "ln_1",
    "widen": "mlp.c_fc",
    "narrow": "mlp.c_proj",
    "feed_forward_norm": "ln_2",
}


class _Converter:
    def __init__(self, path: Path, config: TransformerConfig) -> None:
        self._path, self._config = path, config
        self._tensors = {self._normalize_key(key): tensor for key, tensor in read_safetensors(path).items()}
        #: The results, under the keys of `named_weights`.
        self.weights: dict[str, np.ndarray] = {}

    def _normalize_key(self, key: str) -> str:
        """The first BERT checkpoints call a normalization's parameters gamma and beta."""
        key = key.removeprefix(_BASE_PREFIXES[self._config.model_type])
        return key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")

    def _pop_tensor(self, key: str, *shape: int | None) -> np.ndarray:
        """Return a tensor as float32. A size of None matches any but 0."""
        if (tensor := self._tensors.pop(key, None)) is None:
            raise create_format_error(self._path, f"it lacks the tensor '{key}'")
        sizes = zip(tensor.shape, shape, strict=False)
        if tensor.ndim != len(shape) or not tensor.size or any(expected not in (None, n) for n, expected in sizes):
            raise create_format_error(self._path, f"its '{key}' has shape {tensor.shape}, but the config gives {shape}")
        if tensor.dtype.kind in "biuc":
            raise create_format_error(self._path, f"its '{key}' has the element type {tensor.dtype}, not a float")
        return tensor.astype(np.float32, copy=False)

    def _convert_normalization(self, name: str, source: str) -> None:
        self.weights[f"{name}.scale"] = self._pop_tensor(f"{source}.weight", self._config.width)
        self.weights[f"{name}.bias"] = self._pop_tensor(f"{source}.bias", self._config.width)

    def _convert_block_layer(self, name: str, source: str) -> None:
        if name.endswith("_norm"):
            self._convert_normalization(name, source)
            return
        config, key = self._config, f"{source}.weight"
        input_size = config.hidden_width if name.endswith("narrow") else config.width
        output_size = config.hidden_width if name.endswith("widen") else config.width
        # GPT-2 stores a matrix as `Dense` does, and the encoders store its transpose.
        if config.is_decoder:
            self.weights[f"{name}.W"] = self._pop_tensor(key, input_size, output_size)
        else:
            self.weights[f"{name}.W"] = self._pop_tensor(key, output_size, input_size).T
        self.weights[f"{name}.b"] = self._pop_tensor(f"{source}.bias", output_size)

    def _convert_embeddings(self, token_source: str, position_source: str) -> None:
        config = self._config
        self.weights["tokens.E"] = self._pop_tensor(f"{token_source}.weight", config.vocabulary_size, config.width)
        self.weights["positions.E"] = self._pop_tensor(f"{position_source}.weight", config.max_length, config.width)

    def convert_encoder(self) -> None:
        config = self._config
        self._convert_embeddings("embeddings.word_embeddings", "embeddings.position_embeddings")
        if config.model_type == "bert":
            # Every token has type 0, so that type's embedding is a term of each position's.
            token_types = self._pop_tensor("embeddings.token_type_embeddings.weight", None, config.width)
            self.weights["positions.E"] = self.weights["positions.E"] + token_types[0]
        self._convert_normalization("embedding_norm", "embeddings.LayerNorm")
        prefix, names = _ENCODER_NAMES[config.model_type]
        for index in range(config.block_count):
            for name, source in names.items():
                self._convert_block_layer(f"block_{index}.{name}", f"{prefix}.{index}.{source}")

    def convert_decoder(self) -> None:
        config = self._config
        self._convert_embeddings("wte", "wpe")
        for index in range(config.block_count):
            for role, source, leading in (("W", "weight", (config.width,)), ("b", "bias", ())):
                joined = self._pop_tensor(f"h.{index}.attn.c_attn.{source}", *leading, 3 * config.width)
                for name, part in zip(("query", "key", "value"), np.split(joined, 3, -1), strict=True):
                    self.weights[f"block_{index}.self_attention.{name}.{role}"] = part
            for name, source in _DECODER_NAMES.items():
                self._convert_block_layer(f"block_{index}.{name}", f"h.{index}.{source}")
        self._convert_normalization("final_norm", "ln_f")
        if not config.has_tied_output:
            self.weights["logits.W"] = self._pop_tensor("lm_head.weight", config.vocabulary_size, config.width).T


def read_transformer_weights(path: Path, config: TransformerConfig) -> dict[str, np.ndarray]:
    """Return the base model's weights under our keys, with their shapes checked against `config`."""
    converter = _Converter(path, config)
    if config.is_decoder:
        converter.convert_decoder()
    else:
        converter.convert_encoder()
    return converter.weights
