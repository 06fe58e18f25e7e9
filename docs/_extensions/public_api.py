"""The public names, by their page in the API reference."""

import functools
import inspect
from collections.abc import Iterator
from typing import NamedTuple

import cntk


class Page(NamedTuple):
    """The members of the public `module` that are defined in one of `packages`, which lie below `cntk_layers`."""

    title: str
    module: str
    packages: str = ""

    @property
    def slug(self) -> str:
        return self.title.lower().replace(" ", "-")


#: An object that several pages select goes to the one with the longest matching package, or else to the first.
PAGES = [
    Page("Function", "cntk", "graph.function"),
    Page("Variables and graphs", "cntk"),
    Page("Layers", "cntk.layers", "layers graph.typing"),
    Page("Initializers", "cntk", "graph.initializers"),
    Page("Ops", "cntk", "ops"),
    Page("Sequence ops", "cntk.sequence", "ops.sequence"),
    Page("Random ops", "cntk.random", "ops.random"),
    Page("Losses", "cntk", "ops.losses ops.logit_losses ops.structured ops.metrics"),
    Page("Metrics", "cntk.metrics", "workflow"),
    Page("Callbacks", "cntk.callbacks", "workflow"),
    Page("Learners", "cntk", "learners"),
    Page("Trainers and sessions", "cntk", "train"),
    Page("Distributed training", "cntk", "train.distributed"),
    Page("Readers", "cntk.io", "readers"),
    Page("Image transforms", "cntk.io.transforms", "readers"),
    Page("Decoding", "cntk.decoding", "decoding"),
    Page("Pretrained models", "cntk.pretrained", "pretrained"),
    Page("Logging", "cntk.logging", "logging"),
    Page("Debugging", "cntk.debugging", "debugging"),
    Page("Factorization", "cntk.contrib.netopt.factorization", "contrib.netopt.factorization"),
    Page("Quantization", "cntk.contrib.netopt.quantization", "contrib.netopt.quantization"),
]


def is_documented_here(member: object) -> bool:
    """Whether `member` is code of ours, other than the helpers that `compat` keeps for CNTK's wildcard imports."""
    module = getattr(getattr(member, "fget", member), "__module__", None) or ""
    return module.startswith("cntk_layers.") and not module.startswith("cntk_layers.compat")


def iterate_exports(path: str) -> Iterator[tuple[str, object]]:
    module = functools.reduce(getattr, path.split(".")[1:], cntk)
    for name in sorted(getattr(module, "__all__", vars(module)), key=str.lower):
        member = getattr(module, name)
        if not name.startswith("_") and callable(member) and is_documented_here(member):
            yield f"{path}.{name}", member


@functools.cache
def collect_members() -> dict[Page, dict[str, object]]:
    """Return the members of each page by their public names."""
    candidates = [
        (len(package), page, name, member)
        for page in PAGES
        for name, member in iterate_exports(page.module)
        for package in page.packages.split() or [""]
        if member.__module__.startswith(f"cntk_layers.{package}")
    ]
    best_lengths: dict[int, int] = {}
    for length, _, _, member in candidates:
        best_lengths[id(member)] = max(length, best_lengths.get(id(member), 0))
    members: dict[Page, dict[str, object]] = {page: {} for page in PAGES}
    for length, page, name, member in candidates:
        if length == best_lengths[id(member)]:
            members[page][name] = member
    return members


def list_attributes(member: object) -> list[str]:
    """Return the names of a class's public methods and properties, with those that it inherits."""
    names = [name for name in dir(member) if not name.startswith("_")] if inspect.isclass(member) else []
    attributes = {name: getattr(member, name, None) for name in names}
    return [
        name
        for name, item in attributes.items()
        if (inspect.isroutine(item) or isinstance(item, property)) and is_documented_here(item)
    ]
