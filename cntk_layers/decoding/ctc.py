"""Greedy decoding and prefix beam search of the frames that a model trained with CTC gives."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cntk_layers.graph.operand import Operand
from cntk_layers.ops.structured.ctc_ids import normalize_blank


class Transcript(NamedTuple):
    """One result of `ctc_beam_search`."""

    #: The labels, without blanks.
    tokens: list[int]
    #: The log-probability of those alignments of the tokens that stayed in the beam.
    score: float


def collapse_alignment(class_ids: np.ndarray, blank: int) -> np.ndarray:
    """Return the labels of an alignment: repeats are merged, and then blanks are removed."""
    return class_ids[(np.diff(class_ids, prepend=-1) != 0) & (class_ids != blank)]


def _read_sequences(logits: Iterable[ArrayLike], blank: int) -> Iterator[tuple[np.ndarray, int]]:
    """Yield each sequence's [frames, classes] array, and the class id of its blank."""
    if isinstance(logits, Operand):
        raise TypeError("logits are arrays, such as model.predict(x) returns; within a graph, use C.ctc_best_path")
    for index, sequence in enumerate(logits):
        frames = np.asarray(sequence)
        if frames.ndim != 2:
            raise ValueError(
                f"logits is a list of [frames, classes] arrays, but item {index} has shape {frames.shape}; "
                "put a single sequence in a list"
            )
        blank_id = normalize_blank(blank, frames.shape[1])
        if not np.isfinite(frames.max(1)).all():
            raise ValueError(f"sequence {index} of logits has a frame with NaN, +inf, or only -inf")
        yield frames, blank_id


def ctc_greedy_search(logits: Iterable[ArrayLike], blank: int = 0) -> list[list[int]]:
    """Decode the most probable alignment of each sequence.

    Args:
        logits: For each sequence, a `[frames, classes]` array of scores, as `predict` and `eval` return them.
        blank: The class id of the blank. A negative id counts from the end.

    Returns:
        The labels of each sequence.

    Example:
        >>> C.decoding.ctc_greedy_search([np.eye(3)[[1, 1, 0, 1, 2]]])
        [[1, 1, 2]]
    """
    sequences = _read_sequences(logits, blank)
    return [collapse_alignment(frames.argmax(1), blank_id).tolist() for frames, blank_id in sequences]


def ctc_beam_search(logits: Iterable[ArrayLike], blank: int = 0, width: int = 10) -> list[list[Transcript]]:
    """Search for the most probable label sequences, each of which sums over its alignments.

    Args:
        logits: For each sequence, a `[frames, classes]` array of scores before the softmax, or of log-probabilities.
        blank: The class id of the blank. A negative id counts from the end.
        width: The number of prefixes that are kept after each frame. If none is ever dropped, the scores are exact.

    Returns:
        For each sequence, up to `width` results with `tokens` and `score`, the most probable first.

    Example:
        >>> logits = np.log([[[0.6, 0.4], [0.6, 0.4]]])
        >>> [(each.tokens, round(np.exp(each.score).item(), 2)) for each in C.decoding.ctc_beam_search(logits)[0]]
        [([1], 0.64), ([], 0.36)]
    """
    if operator.index(width) < 1:
        raise ValueError(f"width must be at least 1, got {width}")
    results = []
    for frames, blank_id in _read_sequences(logits, blank):
        beam = _Beam(blank_id, width)
        for scores in frames:
            beam.advance_frame(scores - np.logaddexp.reduce(scores, dtype=np.float64))
        results.append(beam.list_transcripts())
    return results


class _Prefix:
    """A node of the trie of all prefixes so far. One that left the beam and returns is the same node."""

    __slots__ = ("children", "last_token", "parent")

    def __init__(self, parent: _Prefix | None, last_token: int) -> None:
        self.parent, self.last_token = parent, last_token
        self.children: dict[int, _Prefix] = {}

    def append_token(self, token: int) -> _Prefix:
        if token not in self.children:
            self.children[token] = _Prefix(self, token)
        return self.children[token]

    def list_tokens(self) -> list[int]:
        tokens, prefix = [], self
        while prefix.parent:
            tokens.append(prefix.last_token)
            prefix = prefix.parent
        return tokens[::-1]


class _Beam:
    """The best prefixes, each with the scores of its alignments that end in a blank and in its last token."""

    def __init__(self, blank: int, width: int) -> None:
        self._blank, self._width = blank, width
        self._prefixes = [_Prefix(None, blank)]
        self._blank_scores, self._token_scores = np.zeros(1), np.full(1, -np.inf)

    def advance_frame(self, log_probabilities: np.ndarray) -> None:
        prefixes, blank = self._prefixes, self._blank
        last_tokens = [prefix.last_token for prefix in prefixes]
        totals = np.logaddexp(self._blank_scores, self._token_scores)
        # [prefix, class]: the score of the prefix with that class appended. A repeat needs a blank before it.
        candidates = totals[:, None] + log_probabilities
        blank_scores = candidates[:, blank].copy()
        candidates[range(len(prefixes)), last_tokens] = self._blank_scores + log_probabilities[last_tokens]
        token_scores = self._token_scores + log_probabilities[last_tokens]

        index_of = {prefix: index for index, prefix in enumerate(prefixes)}
        for index, prefix in enumerate(prefixes):
            if prefix.parent in index_of:
                duplicate = index_of[prefix.parent], prefix.last_token
                token_scores[index] = np.logaddexp(token_scores[index], candidates[duplicate])
                candidates[duplicate] = -np.inf
        # The blank's column stands for each prefix as it is.
        candidates[:, blank] = np.logaddexp(blank_scores, token_scores)

        scores = candidates.ravel()
        best = np.argpartition(-scores, min(self._width, len(scores)) - 1)[: self._width]
        best = best[scores[best] > -np.inf]
        sources, tokens = np.divmod(best, len(log_probabilities))
        self._blank_scores = np.where(tokens == blank, blank_scores[sources], -np.inf)
        self._token_scores = np.where(tokens == blank, token_scores[sources], scores[best])
        self._prefixes = [
            prefixes[source] if token == blank else prefixes[source].append_token(token)
            for source, token in zip(sources.tolist(), tokens.tolist(), strict=True)
        ]

    def list_transcripts(self) -> list[Transcript]:
        scores = np.logaddexp(self._blank_scores, self._token_scores).tolist()
        transcripts = map(Transcript, map(_Prefix.list_tokens, self._prefixes), scores)
        return sorted(transcripts, key=lambda transcript: (-transcript.score, transcript.tokens))
