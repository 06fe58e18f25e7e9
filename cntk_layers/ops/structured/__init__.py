"""Losses and metrics over whole sequences, rankings and large vocabularies."""

from cntk_layers.ops.structured.ctc import forward_backward, labels_to_graph
from cntk_layers.ops.structured.ctc_ids import ctc_best_path, ctc_loss
from cntk_layers.ops.structured.edit_distance import edit_distance_error
from cntk_layers.ops.structured.ranking import cosine_distance_with_negative_samples, lambda_rank, ndcg_at_1
from cntk_layers.ops.structured.sampling import (
    hierarchical_softmax_layer,
    nce_loss,
    random_sample,
    random_sample_inclusion_frequency,
)

__all__ = [
    "cosine_distance_with_negative_samples",
    "ctc_best_path",
    "ctc_loss",
    "edit_distance_error",
    "forward_backward",
    "hierarchical_softmax_layer",
    "labels_to_graph",
    "lambda_rank",
    "nce_loss",
    "ndcg_at_1",
    "random_sample",
    "random_sample_inclusion_frequency",
]
