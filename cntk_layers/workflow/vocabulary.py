"""`Vocabulary`: maps tokens to ids and back."""

from __future__ import annotations

import collections
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cntk_layers.files import atomic_write
from cntk_layers.readers.base import check_integer

#: A token, or any nesting of lists, arrays and pandas series of tokens.
type Tokens = str | Iterable[Tokens]


class Vocabulary:
    """Numbers distinct tokens from 0.

    Args:
        tokens: The tokens, in the order of their ids.
        unknown: The token in `tokens` that stands for all others. With None, encoding another raises `ValueError`.

    Example:
        >>> words = C.Vocabulary.build([["to", "be"], ["to", "do"]])
        >>> words.encode([["to", "go"]]), words.decode([1, 0]), len(words)
        ([[1, 0]], ['to', '<unk>'], 4)
    """

    def __init__(self, tokens: Iterable[str], unknown: str | None = None) -> None:
        self.tokens, self.unknown = tuple(map(_check_token, tokens)), unknown
        self._ids = {token: index for index, token in enumerate(self.tokens)}
        if len(self._ids) < len(self.tokens):
            duplicate = collections.Counter(self.tokens).most_common(1)[0][0]
            raise ValueError(f"the token {duplicate!r} is listed twice; Vocabulary.build counts repeated tokens")
        if unknown is not None and unknown not in self._ids:
            raise ValueError(f"unknown={unknown!r} is not among the tokens")

    @classmethod
    def build(
        cls,
        data: Iterable[Tokens],
        min_count: int = 1,
        max_size: int | None = None,
        unknown: str | None = "<unk>",
        reserved: Sequence[str] = (),
    ) -> Vocabulary:
        """Create a vocabulary of `unknown`, then `reserved`, then the tokens of `data` by falling frequency.

        Args:
            data: Tokens, or sequences of tokens. A string is one token, so split texts first.
            min_count: Rarer tokens are left out.
            max_size: The largest number of tokens, including `unknown` and `reserved`.
            unknown: The token for all that are left out. Pass None for labels.
            reserved: Further tokens that it always has, such as "<s>".

        Returns:
            The new vocabulary.
        """
        leading = dict.fromkeys([*([] if unknown is None else [unknown]), *reserved])
        size = None if max_size is None else check_integer("max_size", max_size, len(leading))
        counts = collections.Counter(_iterate_tokens(data))
        frequent = sorted((t for t, count in counts.items() if count >= min_count), key=lambda t: (-counts[t], t))
        return cls(list(leading | dict.fromkeys(frequent))[:size], unknown)

    def encode(self, tokens: Tokens) -> Any:
        """Convert tokens to ids.

        Args:
            tokens: A token, or sequences of tokens with any nesting.

        Returns:
            An id, or lists of ids with the same nesting.
        """
        if not isinstance(tokens, str) and isinstance(tokens, Iterable):
            return [self._ids[x] if isinstance(x, str) and x in self._ids else self.encode(x) for x in tokens]
        if _check_token(tokens) not in self._ids and self.unknown is None:
            raise ValueError(f"{tokens!r} is not in the vocabulary, which has no unknown token")
        return self._ids[tokens if tokens in self._ids else self.unknown or ""]

    def decode(self, ids: int | Iterable[Any]) -> Any:
        """Convert ids to tokens.

        Args:
            ids: An id, or sequences of ids with any nesting. A float array, as from `predict`, has a score for each id
                along its last axis, and the highest is selected.

        Returns:
            A token, or lists of tokens with the same nesting.
        """
        if isinstance(ids, np.ndarray):
            is_scores = ids.dtype.kind == "f" and ids.shape[-1:] == (len(self),)
            return self.decode((ids.argmax(-1) if is_scores else ids).tolist())
        if isinstance(ids, Iterable) and not isinstance(ids, str):
            return list(map(self.decode, ids))
        if not isinstance(ids, (int, np.integer)) or not 0 <= ids < len(self):
            raise ValueError(
                f"expected an id from 0 to {len(self) - 1}, or an array of {len(self)} scores; got {ids!r}"
            )
        return self.tokens[ids]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the vocabulary as JSON, with the keys "unknown" and "tokens".

        Args:
            path: The path of the file.
        """
        with atomic_write(path) as file:
            file.write(json.dumps({"unknown": self.unknown, "tokens": self.tokens}, indent=0).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Vocabulary:
        """Read a vocabulary.

        Args:
            path: The path of a file that `save` wrote.

        Returns:
            A vocabulary with the same ids.
        """
        try:
            match json.loads(Path(path).read_bytes()):
                case {"tokens": list(tokens), "unknown": str() | None as unknown}:
                    return cls(tokens, unknown)
            raise ValueError("expected a JSON object with 'tokens' and 'unknown'")
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"cannot read the vocabulary '{path}': {error}") from None

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator[str]:
        return iter(self.tokens)

    def __contains__(self, token: object) -> bool:
        return token in self._ids

    def __repr__(self) -> str:
        return f"Vocabulary({len(self)} tokens, unknown={self.unknown!r})"


def _check_token(token: object) -> str:
    if not isinstance(token, str):
        raise TypeError(f"a token is a string, got {token!r}")
    return str(token)


def _iterate_tokens(data: Tokens) -> Iterator[str]:
    if isinstance(data, str) or not isinstance(data, Iterable):
        yield _check_token(data)
    else:
        for item in data:
            yield from (item,) if isinstance(item, str) else _iterate_tokens(item)
