"""Grows one graph, recipe by recipe, together with the data to feed it."""

from typing import Any, Callable, NamedTuple, Optional

import numpy as np
import scipy.sparse

_MAX_SAMPLE_SIZE = 60


class Recipe(NamedTuple):
    #: (graph, the latest node) -> a new node that depends on it.
    grow: Callable[..., Any]
    #: Whether an item's result may depend on the other items of the minibatch.
    mixes_items: bool


RECIPES: dict = {}


def recipe(name: str = "", mixes_items: bool = False) -> Callable[..., Any]:
    def register(grow: Callable[..., Any]) -> Callable[..., Any]:
        RECIPES[name or grow.__name__] = Recipe(grow, mixes_items)
        return grow

    return register


class _Recorder:
    """Stands for a module, and records which of its names are used."""

    def __init__(self, module: Any, used: set, prefix: str = "") -> None:
        self._module, self._used, self._prefix = module, used, prefix

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._module, name)
        if name in ("sequence", "random"):
            return _Recorder(member, self._used, name + ".")
        self._used.add(self._prefix + name)
        return member


class Graph:
    """`root` is the result, `feeds` its data, and `trace` the recipes with the type that each one gave."""

    def __init__(self, cntk: Any, seed: int, names: Optional[list] = None, items: int = 0) -> None:
        """`names` are the recipes to use, in order, and `items` is the minibatch size. Both are random by default."""
        self.used: set = set()
        self.C = _Recorder(cntk, self.used)
        self.rng = np.random.RandomState(seed)
        self.dtype = np.float64 if self.draw_bool(0.2) else np.float32
        #: The coarsest type that any step computes in.
        self.precision = self.dtype
        self.lengths = [self.draw_int(2, 6) for _ in range(items or self.draw_int(1, 4))]
        self.free_size = self.draw_int(2, 4)
        self.feeds: dict = {}
        self.leaves: list = []
        self.trace: list = []
        #: Set by recipes whose gradient is not worth comparing, or that compute only in inference mode.
        self.forward_only = False
        #: Set by a recipe whose result must be the root.
        self.is_finished = False
        self.nodes: list = []
        names = self.choose_recipes(seed) if names is None else names
        with cntk.default_options(dtype=self.dtype):
            self.root = self._grow(names)

    def choose_recipes(self, seed: int) -> list:
        known = sorted(RECIPES)
        names = [self.draw_choice(known) for _ in range(self.draw_int(1, 4))]
        # Consecutive seeds cover every recipe, whatever is drawn.
        names.insert(self.draw_int(0, len(names)), known[seed % len(known)])
        return names

    def get_recipe(self, name: str) -> Recipe:
        return RECIPES[name]

    def create_feeds(self) -> dict:
        """The data of the inputs that `root` reads."""
        reached = {argument.uid for argument in self.root.arguments}
        return {variable: data for variable, data in self.feeds.items() if variable.uid in reached}

    def _grow(self, names: list) -> Any:
        shape = self.shape()
        x = self.input((self.C.FreeDimension,) + shape if self.draw_bool(0.1) else shape, self.draw_int(1, 2))
        for name in names:
            self.nodes.append(x)
            x = self.get_recipe(name).grow(self, x)
            self.trace.append([name, list(x.shape), len(x.dynamic_axes), np.dtype(x.dtype).name])
            if self.is_finished:
                return x
            if len(x.shape) > 4 or abs(np.prod(x.shape)) > _MAX_SAMPLE_SIZE:
                x = self.project(x, self.shape())
        # Unequal weights, since the plain sum of a softmax or a permutation hides mistakes.
        return x * self.constant(self.known_sizes(x))

    def draw_bool(self, probability: float) -> bool:
        return bool(self.rng.rand() < probability)

    def draw_int(self, low: int, high: int) -> int:
        return int(self.rng.randint(low, high + 1))

    def draw_choice(self, choices: Any) -> Any:
        return choices[self.rng.randint(len(choices))]

    def shape(self, lowest_rank: int = 0) -> tuple:
        return tuple(self.draw_int(1, 4) for _ in range(max(self.draw_choice([0, 1, 1, 1, 2, 2, 3]), lowest_rank)))

    def axis(self, x: Any) -> int:
        return self.draw_int(-len(x.shape), len(x.shape) - 1)

    def known_sizes(self, x: Any) -> tuple:
        return tuple(max(size, 1) for size in x.shape)

    def normal(self, shape: tuple) -> np.ndarray:
        return np.array(self.rng.standard_normal(shape), self.dtype)

    def constant(self, shape: tuple) -> Any:
        return self.C.constant(self.normal(shape), dtype=self.dtype)

    def parameter(self, shape: tuple, scale: float = 0.7) -> Any:
        value = np.array(scale * self.normal(shape), self.dtype)
        self.leaves.append(self.C.parameter(shape, value, self.dtype, name="parameter" + str(len(self.leaves))))
        return self.leaves[-1]

    def input(self, shape: tuple, axes: int, draw: Any = None, sparse: bool = False, own_axis: bool = False) -> Any:
        """An input with 1 or 2 dynamic axes. It needs a gradient unless `draw(shape)` gives its data."""
        options = {"dtype": self.dtype, "needs_gradient": draw is None, "is_sparse": sparse}
        lengths = [self.draw_int(2, 6) for _ in self.lengths] if own_axis else self.lengths
        name = "input" + str(len(self.leaves))
        if own_axis:
            options["sequence_axis"] = self.C.Axis("axis" + str(len(self.leaves)))
        variable = (self.C.sequence if axes == 2 else self.C).input_variable(shape, name=name, **options)
        sizes = tuple(size if size > 0 else self.free_size for size in shape)
        parts = [
            np.array((draw or self.normal)((n,) + sizes), self.dtype)
            for n in (lengths if axes == 2 else [len(lengths)])
        ]
        parts = [scipy.sparse.csr_matrix(part) for part in parts] if sparse else parts
        self.feeds[variable] = parts if axes == 2 else parts[0]
        self.leaves.append(variable)
        return variable

    def one_hots(self, shape: tuple) -> np.ndarray:
        return np.eye(shape[-1])[self.rng.randint(shape[-1], size=shape[:-1])]

    def is_fed_sequence(self, x: Any) -> bool:
        return len(x.dynamic_axes) == 2 and x.dynamic_axes[1] == self.C.Axis.default_dynamic_axis()

    def create_input_like(self, x: Any, shape: tuple, draw: Any = None, sparse: bool = False) -> Any:
        """An input on the dynamic axes of an `x` that `move_to_fed_axes` gave."""
        return self.input(shape, len(x.dynamic_axes), draw, sparse)

    def operand(self, x: Any, shape: tuple, mixed: bool = False) -> Any:
        """A variable of this shape on the dynamic axes of `x`, or on none.

        With `mixed`, one of the two may be a sequence and the other not: CNTK 2.7 allows that only in primitives.
        """
        allowed = [(), x.dynamic_axes] + [x.dynamic_axes[:1]] * mixed
        fitting = [node for node in self.nodes if node.shape == shape and node.dynamic_axes in allowed]
        if fitting and self.draw_bool(0.3):
            return self.draw_choice(fitting)
        axes = self.draw_int(0, 2) if mixed else self.draw_choice([0, len(x.dynamic_axes)])
        if axes == 1 or (axes == 2 and (len(x.dynamic_axes) < 2 or self.is_fed_sequence(x))):
            return self.input(shape, axes)
        return (self.parameter if self.draw_bool(0.7) else self.constant)(tuple(max(size, 1) for size in shape))

    def broadcast_operand(self, x: Any, mixed: bool = False) -> Any:
        shape = tuple(1 if self.draw_bool(0.25) else self.draw_int(1, 3) if size == 1 else size for size in x.shape)
        change = self.draw_choice([0, 0, 0, 1, -1])
        return self.operand(x, (self.draw_int(1, 3),) + shape if change > 0 else shape[-change:], mixed)

    def break_ties(self, x: Any) -> Any:
        """`x` moved a little, so that rounding errors cannot decide a comparison or a tie."""
        return x + self.constant(self.known_sizes(x))

    def reduce_free_axes(self, x: Any, lowest_rank: int = 0) -> Any:
        """`x` without free dimensions, and with at least some static axes."""
        for axis, size in enumerate(x.shape):
            x = x if size > 0 else self.draw_choice([self.C.reduce_sum, self.C.reduce_mean])(x, axis)
        return x if len(x.shape) >= lowest_rank else self.project(x, self.shape(lowest_rank))

    def ensure_rank(self, x: Any) -> Any:
        return x if x.shape else self.reduce_free_axes(x, 1)

    def project(self, x: Any, shape: tuple) -> Any:
        """A learned projection of `x`."""
        x = self.reduce_free_axes(x)
        size = int(np.prod(x.shape))
        weights = self.parameter((size, int(np.prod(shape))), size**-0.5)
        return self.C.reshape(self.C.times(self.C.reshape(x, (size,)), weights), shape)

    def reduce_to_batch(self, x: Any) -> Any:
        """`x` with the batch axis alone."""
        if len(x.dynamic_axes) == 2:
            return self.draw_choice([self.C.sequence.last, self.C.sequence.reduce_sum])(self.reduce_free_axes(x))
        return x if x.dynamic_axes else x + self.input(self.known_sizes(x), 1)

    def sequence(self, x: Any) -> Any:
        x = self.reduce_free_axes(x)
        return x if len(x.dynamic_axes) == 2 else x + self.input(x.shape, 2)

    def move_to_fed_axes(self, x: Any) -> Any:
        """`x` on dynamic axes that new inputs can share."""
        return x if self.is_fed_sequence(x) else self.reduce_to_batch(x)

    def move_to_fed_sequence(self, x: Any) -> Any:
        return self.sequence(self.move_to_fed_axes(x))
