"""The meaning of `verbose`."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from cntk_layers.logging import ProgressBar, ProgressWriter
from cntk_layers.logging.bar import default_writers
from cntk_layers.logging.screens import choose_screen
from cntk_layers.train.distributed.workers import get_job_group
from cntk_layers.workflow.fields import Examples
from cntk_layers.workflow.metrics import Mean, Metric

type Verbosity = Literal["auto", 0, 1, 2]


def _shows_bar(verbose: Verbosity, writers: Sequence[ProgressWriter] = ()) -> bool:
    if verbose not in ("auto", 0, 1, 2):
        raise ValueError(f"verbose is 'auto', 0, 1 or 2, got {verbose!r}")
    return bool(verbose == 1 or (verbose == "auto" and default_writers(writers))) and not get_job_group().rank


def create_progress_bars(
    verbose: Verbosity, writers: Sequence[ProgressWriter], batch_count: int | None, metrics: Sequence[Metric]
) -> list[ProgressWriter]:
    """Return what `fit` adds to the user's `writers`."""
    if not _shows_bar(verbose, writers):
        return []
    bar = ProgressBar(total_minibatches=batch_count)
    # The bar receives the mean of the first metric's graph, which for perplexity is not the score.
    is_plain_mean = metrics and type(metrics[0]).compute_result is Mean.compute_result
    bar.metric_name = metrics[0].name if is_plain_mean else ""
    return [bar]


def report_progress(batches: Iterable[Examples], example_count: int | None, verbose: Verbosity) -> Iterator[Examples]:
    """Yield `batches`, and show how many of the examples are done."""
    shows_bar, screen, done_count, next_draw_time = _shows_bar(verbose), choose_screen(), 0, 0.0
    for batch in batches:
        yield batch
        done_count += batch.example_count
        if shows_bar and time.perf_counter() >= next_draw_time:
            screen.show(done_count / example_count if example_count else None, f"{done_count:,} examples")
            next_draw_time = time.perf_counter() + screen.interval
    if shows_bar or verbose == 2:
        screen.show(1, f"{done_count:,} examples")
        screen.close()
