"""BERT-family encoders and GPT-2-family decoders, built from our layers with the hub's weights."""

from __future__ import annotations

import os

import numpy as np

from cntk_layers import layers, ops
from cntk_layers.graph import Function, default_options
from cntk_layers.pretrained.hub import CONFIG_FILE, WEIGHTS_FILE, locate_model_file
from cntk_layers.pretrained.transformer_config import TransformerConfig, read_config
from cntk_layers.pretrained.transformer_weights import read_transformer_weights


def _build_network(config: TransformerConfig, dropout_rate: float) -> Function:
    width, is_decoder = config.width, config.is_decoder

    def create_normalization(name: str) -> Function:
        return layers.LayerNormalization(epsilon=config.epsilon, name=name, epsilon_in_variance=True)

    embedding = layers.Embedding(width, init=0, name="tokens")
    x = embedding(ops.sequence.input_variable(config.vocabulary_size, is_sparse=True, name="input_ids"))
    x = layers.PositionalEmbedding(width, config.max_length, init=0, name="positions")(x)
    x = x if is_decoder else create_normalization("embedding_norm")(x)
    x = layers.Dropout(dropout_rate)(x) if dropout_rate else x
    for index in range(config.block_count):
        block = layers.TransformerBlock(
            width,
            config.head_count,
            config.hidden_width,
            causal=is_decoder,
            dropout_rate=dropout_rate,
            norm_first=is_decoder,
            activation=config.activation,
            init=0,
            epsilon=config.epsilon,
            name=f"block_{index}",
            epsilon_in_variance=True,
        )
        x = block(x)
    if not is_decoder:
        return x
    x = create_normalization("final_norm")(x)
    if config.has_tied_output:
        return ops.times_transpose(x, embedding.E, name="logits")
    return layers.Dense(config.vocabulary_size, None, init=0, bias=False, name="logits")(x)


def load_transformer(
    name_or_directory: str | os.PathLike[str], *, dropout_rate: float | None = None, revision: str | None = None
) -> Function:
    """A pretrained BERT, DistilBERT or MiniLM encoder, or a GPT-2 decoder, made of `TransformerBlock` layers.

    Only `config.json` and `model.safetensors` are read, and no code from the hub runs. A checkpoint's task head, such
    as a pooler or a classifier, is left out.

    Args:
        name_or_directory: A directory that has both files, or else a model's name on the Hugging Face hub, such as
            "distilbert/distilgpt2", which is downloaded once.
        dropout_rate: The dropout rate in training, of the embeddings and of each sublayer's output. By default the
            configuration's.
        revision: A branch, tag or commit of the model on the hub.

    Returns:
        A function of one sequence input, `input_ids`, which takes lists of token ids. For each token, an encoder gives
        its last hidden state, and a decoder gives the logits of the next token. The blocks are named `block_0`,
        `block_1` and so on.
    """
    config = read_config(locate_model_file(name_or_directory, CONFIG_FILE, revision))
    weights = read_transformer_weights(locate_model_file(name_or_directory, WEIGHTS_FILE, revision), config)
    # The checkpoint defines the architecture, whatever defaults the caller has set for its own layers.
    with default_options(dtype=np.float32, bias=True):
        model = _build_network(config, config.dropout_rate if dropout_rate is None else dropout_rate)
    for key, variable in model.named_weights().items():
        variable.value = weights.pop(key)
    return model
