"""Integer arithmetic on symbols: polynomials whose factors are symbols, floor divisions, minima and maxima.

Equal polynomials have one normal form, so `==` proves that two sizes are always equal. JAX's symbolic dimensions offer
the same operations, but their comparisons take minutes for the size after five strided convolutions.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from cntk_layers.ops.onnx.size_expressions import MAX_EXPRESSION_LENGTH

type Integer = int | Polynomial
#: Sorted, with a repeated factor for a power.
type Monomial = tuple[Factor, ...]
#: The least and the greatest value, which may be infinite.
type Bounds = tuple[float, float]

_MAX_PROOF_DEPTH = 5


@dataclasses.dataclass(frozen=True, order=True)
class Factor:
    """A symbol, or a function of two operands. Its text identifies it."""

    text: str
    bounds: Bounds = dataclasses.field(compare=False)
    #: What the caller attached to each symbol in it.
    symbols: Mapping[str, Any] = dataclasses.field(compare=False)
    function: str = dataclasses.field(default="", compare=False)
    operands: tuple[Integer, ...] = dataclasses.field(default=(), compare=False)


class Polynomial:
    """A value that is not constant. An operation whose result is constant returns an `int`."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (len(term[0]), term[0]), reverse=True))
        products = (
            "*".join([str(coefficient)] * (coefficient != 1 or not monomial) + [factor.text for factor in monomial])
            for monomial, coefficient in self.terms.items()
        )
        self._text = " + ".join(products).replace(" + -", " - ")
        # Each operation can multiply the length.
        if len(self._text) > MAX_EXPRESSION_LENGTH:
            raise ValueError(f"it computes a size expression of more than {MAX_EXPRESSION_LENGTH} characters")

    @functools.cached_property
    def symbols(self) -> dict[str, Any]:
        return {name: item for monomial in self.terms for factor in monomial for name, item in factor.symbols.items()}

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __add__(self, other: Integer) -> Integer:
        return _add_terms([*self.terms.items(), *_get_terms(other).items()])

    def __mul__(self, other: Integer) -> Integer:
        return _add_terms(
            (tuple(sorted(left + right)), left_coefficient * right_coefficient)
            for left, left_coefficient in self.terms.items()
            for right, right_coefficient in _get_terms(other).items()
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Integer:
        return self * -1

    def __sub__(self, other: Integer) -> Integer:
        return self + -other

    def __rsub__(self, other: int) -> Integer:
        return -self + other

    def __floordiv__(self, other: Integer) -> Integer:
        return _divide(self, other)

    def __rfloordiv__(self, other: int) -> Integer:
        return _divide(other, self)

    def __mod__(self, other: Integer) -> Integer:
        return self - other * (self // other)

    def __rmod__(self, other: int) -> Integer:
        return other - self * (other // self)


def create_symbol(name: str, description: Any) -> Polynomial:
    """A positive integer."""
    return Polynomial({(Factor(name, (1, math.inf), {name: description}),): 1})


def _get_terms(value: Integer) -> Mapping[Monomial, int]:
    return value.terms if isinstance(value, Polynomial) else {(): int(value)} if value else {}


def _add_terms(terms: Iterable[tuple[Monomial, int]]) -> Integer:
    totals: dict[Monomial, int] = collections.defaultdict(int)
    for monomial, coefficient in terms:
        totals[monomial] += coefficient
    totals = {monomial: coefficient for monomial, coefficient in totals.items() if coefficient}
    return Polynomial(totals) if any(totals) else totals.get((), 0)


def _create_call(function: str, left: Integer, right: Integer, bounds: Bounds) -> Polynomial:
    symbols = {name: item for x in (left, right) if isinstance(x, Polynomial) for name, item in x.symbols.items()}
    return Polynomial({(Factor(f"{function}({left}, {right})", bounds, symbols, function, (left, right)),): 1})


def _compute_bounds(value: Integer) -> Bounds:
    lowest: float = 0
    highest: float = 0
    for monomial, coefficient in _get_terms(value).items():
        bounds: Bounds = (coefficient, coefficient)
        for factor in monomial:
            products = [a * b if a and b else 0 for a in bounds for b in factor.bounds]
            bounds = min(products), max(products)
        lowest, highest = lowest + bounds[0], highest + bounds[1]
    return lowest, highest


def _is_nonnegative(value: Integer, depth: int = _MAX_PROOF_DEPTH) -> bool:
    """Whether that can be proved, by replacing the longest function call with bounds on it, `depth` times at most."""
    lowest, highest = _compute_bounds(value)
    calls = [
        (monomial[0], n) for monomial, n in _get_terms(value).items() if len(monomial) == 1 and monomial[0].function
    ]
    if lowest >= 0 or highest < 0 or not calls or depth == 0:
        return lowest >= 0
    call, coefficient = max(calls, key=lambda term: len(term[0].text))
    rest, (left, right) = value - Polynomial({(call,): coefficient}), call.operands
    if call.function != "floordiv":
        combine = any if (call.function == "max") == (coefficient > 0) else all
        return combine(_is_nonnegative(rest + coefficient * operand, depth - 1) for operand in (left, right))
    if isinstance(right, Polynomial):
        return False
    # `right * call` lies between `left - right + 1` and `left`. An integer above -1 is not negative.
    scaled_call = left - right + 1 if coefficient > 0 else left
    return _is_nonnegative(right * rest + coefficient * scaled_call + right - 1, depth - 1)


def minimum(left: Integer, right: Integer) -> Integer:
    return _choose_extremum("min", left, right)


def maximum(left: Integer, right: Integer) -> Integer:
    return _choose_extremum("max", left, right)


def _choose_extremum(function: str, left: Integer, right: Integer) -> Integer:
    for smaller, larger in ((left, right), (right, left)):
        if _is_nonnegative(larger - smaller):
            return smaller if function == "min" else larger
    lowest, highest = map(min if function == "min" else max, _compute_bounds(left), _compute_bounds(right))
    left, right = sorted((left, right), key=str, reverse=True)
    return _create_call(function, left, right, (lowest, highest))


def divide_exactly(dividend: Integer, divisor: Integer) -> Integer | None:
    """The quotient by long division, or None if that leaves a remainder."""
    if divisor == 0:
        return None
    (divisor_monomial, divisor_coefficient), *_ = _get_terms(divisor).items()
    quotient: Integer = 0
    while dividend != 0:
        (monomial, coefficient), *_ = _get_terms(dividend).items()
        factors = collections.Counter(monomial)
        factors.subtract(divisor_monomial)
        if coefficient % divisor_coefficient or min(factors.values(), default=0) < 0:
            return None
        term = _add_terms([(tuple(sorted(factors.elements())), coefficient // divisor_coefficient)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def _divide(dividend: Integer, divisor: Integer) -> Integer:
    if (quotient := divide_exactly(dividend, divisor)) is not None:
        return quotient
    if isinstance(divisor, Polynomial):
        is_nonnegative = _is_nonnegative(dividend) and _is_nonnegative(divisor)
        return _create_call("floordiv", dividend, divisor, (0 if is_nonnegative else -math.inf, math.inf))
    if divisor < 0:
        return _divide(-dividend, -divisor)
    terms = _get_terms(dividend).items()
    quotient = _add_terms((monomial, n // divisor) for monomial, n in terms if not monomial or n % divisor == 0)
    remainder = dividend - quotient * divisor
    lowest, highest = (bound // divisor if math.isfinite(bound) else bound for bound in _compute_bounds(remainder))
    return quotient + (
        int(lowest) if lowest == highest else _create_call("floordiv", remainder, divisor, (lowest, highest))
    )
