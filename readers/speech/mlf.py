"""HTK's master label files."""

from __future__ import annotations

import array
import functools
import os
from collections.abc import Iterator, Mapping

import numpy as np
from cntk_layers.readers.errors import make_read_error, quote_excerpt
from cntk_layers.readers.speech.utterances import MAX_FRAMES, BadUtterance, Utterance, Utterances, get_only_stream
from cntk_layers.readers.streams import StreamDefsLike
from cntk_layers.readers.text import TextFile, parse_integer

_HEADER = "#!MLF!#"
#: Times are in units of 100 ns, and a frame is 10 ms.
_TIME_PER_FRAME = 100_000


class HTKMLFDeserializer(Utterances):
    """Reads one-hot frame labels: `StreamDefs(y=StreamDef(shape=132, mlf='train.mlf'))`.

    Args:
        label_mapping_file: A file with one state name on each line, in the order of the classes.
        streams: A `StreamDefs` of one stream with `mlf`, and the number of classes as its `shape`. Each utterance is a
            sequence with a sparse vector for every 10 ms frame.
        phoneBoundaries: Whether the first frame of each MLF line has the value 2, as `labels_to_graph` needs.
    """

    def __init__(
        self, label_mapping_file: str | os.PathLike[str], streams: StreamDefsLike, phoneBoundaries: bool = False
    ) -> None:
        name, definition, paths = get_only_stream(streams, "HTKMLFDeserializer", "mlf")
        classes = _read_states(TextFile(label_mapping_file))
        utterances = (it for path in paths for it in _read_mlf(TextFile(path), classes, phoneBoundaries))
        super().__init__(name, {**definition, "is_sparse": True}, paths, utterances)


def _read_states(file: TextFile) -> dict[str, int]:
    classes: dict[str, int] = {}
    for line, name in file.lines():
        if name in classes or len(name.split()) > 1:
            cause = "is listed twice" if name in classes else "is not one state name"
            raise make_read_error(file.name, line, f"{quote_excerpt(name)} {cause}")
        classes[name] = len(classes)
    if not classes:
        raise make_read_error(file.name, None, "the file lists no states")
    return classes


def _read_mlf(file: TextFile, classes: Mapping[str, int], marks_starts: bool) -> Iterator[Utterance]:
    lines = file.lines()
    line, text = next(lines, (1, ""))
    if text != _HEADER:
        raise make_read_error(file.name, line, f"an MLF starts with {_HEADER}, got {quote_excerpt(text)}")
    current: _Labels | None = None
    for line, text in lines:
        if text.startswith('"') and current:
            yield current.finish(is_closed=False, marks_starts=marks_starts)
            current = None
        if current is None and text != _HEADER:
            if not (len(text) > 2 and text[0] == text[-1] == '"'):
                raise make_read_error(
                    file.name, line, f'expected a name in quotes, such as "a.lab", got {quote_excerpt(text)}'
                )
            current = _Labels(Utterance(os.path.splitext(text[1:-1].removeprefix("*/"))[0], file.name, line))
        elif current and text == ".":
            yield current.finish(is_closed=True, marks_starts=marks_starts)
            current = None
        elif current and not current.utterance.fault:
            try:
                current.add(text, classes)
            except BadUtterance as error:
                current.utterance.line, current.utterance.fault = line, str(error)
    if current:
        yield current.finish(is_closed=False, marks_starts=marks_starts)


class _Labels:
    """An utterance's labels as runs of one class."""

    def __init__(self, utterance: Utterance) -> None:
        self.utterance = utterance
        self._classes, self._lengths, self._frames = array.array("i"), array.array("i"), 0

    def add(self, text: str, classes: Mapping[str, int]) -> None:
        words = [*text.split(None, 3), "", "", ""]
        start, end, state = parse_integer(words[0]), parse_integer(words[1]), words[2]
        if start is None or end is None or not state or not 0 <= start <= end:
            raise BadUtterance(f"expected a start, a later end and a state, got {quote_excerpt(text)}")
        if state not in classes:
            raise BadUtterance(f"the state {quote_excerpt(state)} is not in the label mapping file")
        if end - start >= _TIME_PER_FRAME - 1:
            start, end = ((time + _TIME_PER_FRAME // 2) // _TIME_PER_FRAME for time in (start, end))
        if start == end:
            return
        if start != self._frames:
            raise BadUtterance(f"this label starts at frame {start}, but the labels so far end at {self._frames}")
        if end > MAX_FRAMES:
            raise BadUtterance(f"it claims {end} frames, over the limit of {MAX_FRAMES}")
        self._classes.append(classes[state])
        self._lengths.append(end - start)
        self._frames = end

    def finish(self, is_closed: bool, marks_starts: bool) -> Utterance:
        utterance = self.utterance
        if not is_closed:
            utterance.fault = utterance.fault or "its labels do not end with a line that has only a dot"
        if not utterance.fault:
            utterance.nbytes = 4 * self._frames
            utterance.load = functools.partial(_frame_classes, self._classes, self._lengths, marks_starts)
        return utterance


def _frame_classes(classes: array.array, lengths: array.array, marks_starts: bool) -> np.ndarray:
    frames = np.repeat(np.asarray(classes), lengths)
    if marks_starts and len(frames):
        frames[np.cumsum(lengths) - lengths] = ~np.asarray(classes)
    return frames
