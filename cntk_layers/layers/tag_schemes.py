"""The BIO and BIOES schemes, which mark the spans of a sequence with a tag for each step."""

from __future__ import annotations

from collections.abc import Iterable

#: The ids of a tag and of the next one. None stands for the start or the end of the sequence.
type Transition = tuple[int | None, int | None]

_OUTSIDE = ("O", "")


def split_tag(tag: str) -> tuple[str, str]:
    """Return the prefix and the entity type of a tag such as "B-city". A tag without a prefix is outside any span."""
    if not isinstance(tag, str):
        raise TypeError(f"a tag is a string such as 'B-city', got {tag!r}")
    return (tag[0], tag[2:]) if tag and tag[0] in "BIES" and tag[1:2] in "-_" else _OUTSIDE


def list_forbidden_transitions(tags: Iterable[str]) -> list[Transition]:
    """List the transitions that no well-formed sequence of tags has, for `CRF`.

    `I-x` and `E-x` must follow `B-x` or `I-x`. If any tag starts with `E-` or `S-`, a span must also end with one.

    Args:
        tags: The tag of each class id, such as `["O", "B-city", "I-city"]`, or a `Vocabulary`.

    Returns:
        Pairs of the ids of a tag and of the next one, where None is the start or the end of the sequence.

    Example:
        >>> C.layers.list_forbidden_transitions(["O", "B-city", "I-city"])
        [(0, 2), (None, 2)]
    """
    parsed: dict[int | None, tuple[str, str]] = dict(enumerate(map(split_tag, tags)))
    prefixes = {prefix for prefix, _ in parsed.values()}
    if prefixes.isdisjoint("BS"):
        raise ValueError("tags must be BIO or BIOES tags such as 'B-city' and 'I-city', but none starts with B or S")
    marks_ends = not prefixes.isdisjoint("ES")
    parsed[None] = _OUTSIDE

    def is_allowed(previous_prefix: str, previous_type: str, prefix: str, entity_type: str) -> bool:
        if prefix in "IE":
            return previous_prefix in "BI" and previous_type == entity_type
        return not (marks_ends and previous_prefix in "BI")

    return [(first, second) for first in parsed for second in parsed if not is_allowed(*parsed[first], *parsed[second])]
