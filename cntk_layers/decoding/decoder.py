"""`Decoder`: checks what the user asks for, runs a compiled search, and presents its results."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from cntk_layers import ops
from cntk_layers.compiler.backend import Backend
from cntk_layers.compiler.batching.layouts import pad_rows
from cntk_layers.compiler.batching.packing import Batch
from cntk_layers.compiler.lowering.interpreter import Effects, Interpreter
from cntk_layers.compiler.program import Program
from cntk_layers.decoding.causality import require_causal
from cntk_layers.decoding.search import SearchLimits, SearchRequest, SearchResult, run_search
from cntk_layers.decoding.selection import RandomSelector, Selector, TopSelector
from cntk_layers.decoding.sharding import Shard, map_shards, pack_shards
from cntk_layers.decoding.stepping import Stepper, holds_token_ids
from cntk_layers.graph.function import Function
from cntk_layers.graph.seeds import choose_seed
from cntk_layers.graph.type_aliases import Feeds
from cntk_layers.graph.variable import Variable, as_variable
from cntk_layers.runtime.compile_options import get_compile_options
from cntk_layers.runtime.executable_cache import compile_function
from cntk_layers.runtime.runner import Runner
from cntk_layers.values import SparseRows, Value
from cntk_layers.values.feeds import bind_feeds

Tokens = Sequence[int]


class Hypothesis(NamedTuple):
    """One result of a beam search."""

    #: The generated tokens, without the end token.
    tokens: list[int]
    #: The log-probability of the tokens, and of the end token if it came.
    score: float
    #: Whether the end token came, rather than `max_length`.
    ended: bool


class Decoder:
    """Generates tokens from a model that gives, at each step of `history`, the logits of the next token.

    The model's current parameters are used at each call.

    Args:
        logits: The model's output, a vector with an element for each token, on the sequence axis of `history`.
        history: A sequence input of one-hot vectors or of token ids.
        start: The token that generation begins from. With None, it begins from the prompts.
        end: The token at which generation stops.
        max_length: The maximum number of generated tokens.

    Example:
        >>> history = C.sequence.input_variable(4)
        >>> counting = C.times(history, 9 * np.roll(np.eye(4), 1, axis=1))
        >>> decoder = C.decoding.Decoder(counting, history, start=0, end=3)
        >>> decoder.greedy(prompts=[[], [1]])
        [[1, 2], [2]]
        >>> decoder.beam_search(width=2)[0][0].tokens
        [1, 2]
    """

    def __init__(
        self,
        logits: Variable | Function,
        history: Variable,
        start: int | None = None,
        end: int | None = None,
        max_length: int = 100,
    ) -> None:
        self._logits = as_variable(logits)
        if not (isinstance(history, Variable) and history.is_input and history.has_sequence_axis()):
            raise TypeError(f"history must be made by sequence.input_variable, got {history!r}")
        if len(history.dynamic_axes) > 2:
            raise ValueError(f"history must be a sequence of tokens, but {history} is a nested sequence")
        self._vocabulary = math.prod(self._logits.shape)
        if self._logits.shape[-1:] != (self._vocabulary,) or history.shape not in ((), (1,), (self._vocabulary,)):
            raise ValueError(
                f"the logits have shape {self._logits.shape} and the history {history.shape}; "
                "both must be vectors with an element for each token, unless the history holds token numbers"
            )
        self._history, self._max_length = history, _require_positive("max_length", max_length)
        self._start = self._validate_tokens([] if start is None else [start])
        self._end = -1 if end is None else self._validate_tokens([end])[0]
        self._compile()

    def _compile(self) -> None:
        options = get_compile_options()
        self._runner = Runner([self._logits], False, options)
        program = self._runner.program
        final = program.graph.producer.get(program.outputs[0])
        if final and final.op.name == "Softmax":
            self._runner = Runner([ops.log(self._logits).output], False, options)
        program = self._runner.program
        require_causal(program, self._history)
        history_group = program.layout_group_of[self._history]
        assert history_group.batch
        self._item_group_index = program.layout_groups.index(history_group.batch)
        # Capacities are chosen by the cost of padding, and a padding item has a row in every step of the search.
        history_group.batch.row_flops += self._max_length * history_group.row_flops
        search = functools.partial(_search_program, program, self._history)
        self._search = compile_function(search, options, static_argnums=0)

    def _validate_tokens(self, tokens: Tokens) -> list[int]:
        numbers = list(map(operator.index, tokens))
        for number in numbers:
            if not 0 <= number < self._vocabulary:
                raise ValueError(f"there is no token {number}; the model has {self._vocabulary}, numbered from 0")
        return numbers

    def greedy(self, feeds: Feeds | None = None, prompts: Sequence[Tokens] | None = None) -> list[list[int]]:
        """Generate by always taking the likeliest token.

        Args:
            feeds: Data for the model's inputs other than `history`, as for `eval`.
            prompts: For each item, tokens that follow `start` and are not returned.

        Returns:
            A list of tokens for each item, without the end token.
        """
        return [hypotheses[0].tokens for hypotheses in self.beam_search(feeds, prompts, width=1)]

    def sample(
        self,
        feeds: Feeds | None = None,
        prompts: Sequence[Tokens] | None = None,
        temperature: float = 1,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> list[list[int]]:
        """Generate by drawing each token from `softmax(logits / temperature)`.

        Args:
            feeds: Data for the model's inputs other than `history`, as for `eval`.
            prompts: For each item, tokens that follow `start` and are not returned.
            temperature: A positive divisor of the logits.
            top_k: Draw from only this many of the likeliest tokens.
            top_p: Draw from only the fewest tokens that hold this much probability.
            seed: The random seed. By default each call gets its own.

        Returns:
            A list of tokens for each item, without the end token.
        """
        if not temperature > 0:
            raise ValueError(f"temperature must be positive, got {temperature}; greedy() is the limit at 0")
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
        selector = RandomSelector(
            seed=np.uint32(choose_seed(seed) % 2**32),
            temperature=float(temperature),
            top_p=None if top_p is None else float(top_p),
            top_k=None if top_k is None else _require_positive("top_k", top_k),
        )
        return [hypotheses[0].tokens for hypotheses in self._run(feeds, prompts, selector)]

    def beam_search(
        self,
        feeds: Feeds | None = None,
        prompts: Sequence[Tokens] | None = None,
        width: int = 4,
        length_penalty: float = 0,
    ) -> list[list[Hypothesis]]:
        """Search for the likeliest sequences.

        Args:
            feeds: Data for the model's inputs other than `history`, as for `eval`.
            prompts: For each item, tokens that follow `start` and are not returned.
            width: The number of hypotheses that are kept at each step.
            length_penalty: Hypotheses are ranked by `score / length ** length_penalty`.

        Returns:
            For each item, the `width` best hypotheses found, best first.
        """
        width = _require_positive("width", width)
        return self._run(feeds, prompts, TopSelector(width), width, float(length_penalty))

    def _run(
        self,
        feeds: Feeds | None,
        prompts: Sequence[Tokens] | None,
        selector: Selector,
        width: int = 1,
        length_penalty: float = 0.0,
    ) -> list[list[Hypothesis]]:
        if self._runner.is_stale or self._runner.program.options != get_compile_options():
            self._compile()
        runner, program, history = self._runner, self._runner.program, self._history
        other_inputs = [variable for variable in program.inputs if variable is not history]
        if not other_inputs and feeds is not None and (not isinstance(feeds, Mapping) or history in feeds):
            raise ValueError("feeds is for inputs other than history, and the model has none; pass tokens as prompts=")
        bound = bind_feeds(feeds, other_inputs)
        prefixes = self._make_prefixes(prompts, bound)
        # The search's first step takes each prefix's last token, since only that one needs logits.
        bound[history] = _encode_history(history, [prefix[:-1] for prefix in prefixes])
        history_group = program.layout_group_of[history]
        shards, backend = pack_shards(runner, bound, history_group, len(prefixes), width)
        settings = _StaticSettings(
            SearchLimits(width, self._max_length, self._end), backend, len(bound[history].rows) > 0
        )
        capacity = shards[0].inputs.batch.sizes.capacities[self._item_group_index].row_count
        last_tokens = np.array([prefix[-1] for prefix in prefixes], np.int32)
        with runner.borrow_stored_arrays() as stored_arrays:

            def search_shard(shard: Shard) -> SearchResult:
                first_tokens = pad_rows(last_tokens[shard.items], capacity)
                request = SearchRequest(first_tokens, np.int32(shard.items[0]), selector, length_penalty)
                with program.enter_scope():
                    result = self._search(settings, stored_arrays, shard.inputs.batch, request)
                    return jax.device_get(runner.wait_for_result(result, shard.inputs))

            results = map_shards(search_shard, shards)
        for result in results:
            runner.raise_failures(list(result.failures))
        runner.commit_effects(shards[0].inputs, Effects({}, [None] * len(program.stateful_delays), []))
        return [
            self._collect_hypotheses(result, slice(index * width, (index + 1) * width), item)
            for shard, result in zip(shards, results, strict=True)
            for index, item in enumerate(shard.items.tolist())
        ]

    def _make_prefixes(self, prompts: Sequence[Tokens] | None, bound: dict[Variable, Value]) -> list[list[int]]:
        counts = [value.num_sequences for variable, value in bound.items() if variable.dynamic_axes]
        if prompts is None:
            prompts = [[]] * (counts[0] if counts else 1)
        if not len(prompts) or any(np.ndim(prompt) != 1 for prompt in prompts):
            raise ValueError("prompts holds a list of token numbers for each item, such as [[5, 2]]")
        if counts and counts[0] != len(prompts):
            raise ValueError(f"the feeds have {counts[0]} items, but there are {len(prompts)} prompts")
        prefixes = [self._start + self._validate_tokens(prompt) for prompt in prompts]
        if not all(prefixes):
            raise ValueError("there is no token to begin from; give the Decoder a start token, or each item a prompt")
        return prefixes

    def _collect_hypotheses(self, result: SearchResult, beams: slice, item: int) -> list[Hypothesis]:
        scores = result.beams.scores[beams].tolist()
        if any(map(math.isnan, scores)) or scores[0] == -math.inf:
            raise RuntimeError(f"the model's logits for item {item} are not finite; its training may have diverged")
        hypotheses = []
        for row, length, score in zip(result.tokens[beams], result.beams.lengths[beams], scores, strict=True):
            if score > -math.inf:
                tokens = row[:length].tolist()
                ended = tokens[-1] == self._end
                hypotheses.append(Hypothesis(tokens[: len(tokens) - ended], score, ended))
        return hypotheses


class _StaticSettings(NamedTuple):
    """Each new value is a new compilation."""

    limits: SearchLimits
    step_backend: Backend
    has_prompts: bool


def _search_program(
    program: Program,
    history: Variable,
    settings: _StaticSettings,
    stored_arrays: Sequence[jax.Array],
    batch: Batch,
    request: SearchRequest,
) -> SearchResult:
    stepper = Stepper(Interpreter(program, stored_arrays, batch), history, settings.step_backend, settings.has_prompts)
    return run_search(stepper, settings.limits, request)


def _require_positive(name: str, number: int) -> int:
    if operator.index(number) < 1:
        raise ValueError(f"{name} must be at least 1, got {number}")
    return int(number)


def _encode_history(history: Variable, sequences: list[list[int]]) -> Value:
    tokens = np.fromiter(itertools.chain.from_iterable(sequences), np.int64)
    lengths = np.array(list(map(len, sequences)), np.int64)
    if holds_token_ids(history):
        return Value.from_rows(tokens.astype(history.dtype).reshape(-1, *history.shape), lengths)
    ones = np.ones(len(tokens), history.dtype)
    return Value.from_rows(SparseRows(np.arange(len(ones) + 1), tokens, ones, (len(ones), *history.shape)), lengths)
