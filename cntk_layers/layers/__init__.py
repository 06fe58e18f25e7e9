"""Layer factories. They are built from public ops, and know nothing of JAX, layouts or padding."""

from cntk_layers.graph import typing as _typing
from cntk_layers.graph.typing import *
from cntk_layers.layers import vision
from cntk_layers.layers.attention import AttentionModel
from cntk_layers.layers.blocks import (
    Activation,
    Dropout,
    ForwardDeclaration,
    Label,
    Stabilizer,
    _get_initial_state_or_default,
    _initializer_for,
    _inject_name,
    identity,
)
from cntk_layers.layers.cells import GRU, LSTM, MinGRU, RNNStep, RNNUnit
from cntk_layers.layers.composition import For, ResNetBlock, Sequential, SequentialClique
from cntk_layers.layers.crf import CRF, crf_log_likelihood, crf_loss, crf_marginals
from cntk_layers.layers.linear import Dense, Embedding, Unembedding
from cntk_layers.layers.recurrences import (
    Bidirectional,
    Fold,
    Recurrence,
    RecurrenceFrom,
    UnfoldFrom,
    _sanitize_function,
    _santize_step_function,
)
from cntk_layers.layers.state_space import MambaBlock
from cntk_layers.layers.tag_schemes import list_forbidden_transitions
from cntk_layers.layers.transformer import MultiHeadAttention, PositionalEmbedding, PositionalEncoding, TransformerBlock
from cntk_layers.layers.vision import *
from cntk_layers.layers.windows import Delay, PastValueWindow

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "Activation",
    "AttentionModel",
    "Bidirectional",
    "Delay",
    "Dense",
    "Dropout",
    "Embedding",
    "Fold",
    "For",
    "ForwardDeclaration",
    "Label",
    "MambaBlock",
    "MinGRU",
    "MultiHeadAttention",
    "PastValueWindow",
    "PositionalEmbedding",
    "PositionalEncoding",
    "RNNStep",
    "RNNUnit",
    "Recurrence",
    "RecurrenceFrom",
    "ResNetBlock",
    "Sequential",
    "SequentialClique",
    "Stabilizer",
    "TransformerBlock",
    "Unembedding",
    "UnfoldFrom",
    "crf_log_likelihood",
    "crf_loss",
    "crf_marginals",
    "identity",
    "list_forbidden_transitions",
]
__all__ += vision.__all__
__all__ += _typing.__all__
