"""`FitHistory`: the scores of each epoch."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping

from cntk_layers.extras import require

VALIDATION_PREFIX = "val_"


@dataclasses.dataclass
class FitHistory:
    """What `fit` returns. As in Keras, `history["loss"]` is a list with an element for each epoch."""

    #: The index of each epoch that has run.
    epoch: list[int] = dataclasses.field(default_factory=list)
    #: The scores by name. Those on the validation data start with `val_`.
    history: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    #: The epochs at which each score was recorded. They differ with `validation_freq`.
    epochs_by_name: dict[str, list[int]] = dataclasses.field(default_factory=dict, repr=False)

    def __getitem__(self, name: str) -> list[float]:
        return self.history[name]

    def add_epoch(self, epoch: int, logs: Mapping[str, float]) -> None:
        """Record the scores of an epoch.

        Args:
            epoch: The index of the epoch.
            logs: The scores by name.
        """
        self.epoch.append(epoch)
        for name, score in logs.items():
            self.history.setdefault(name, []).append(score)
            self.epochs_by_name.setdefault(name, []).append(epoch)

    def plot(self, filename: str | os.PathLike[str] | None = None) -> None:
        """Plot each score against the epoch, beside its validation score.

        Args:
            filename: Where to save the figure. The default is to show it.
        """
        titles = list(dict.fromkeys(name.removeprefix(VALIDATION_PREFIX) for name in self.history))
        if not titles:
            raise ValueError("this history is empty, because no epoch has run")
        pyplot = require("matplotlib.pyplot", "plots")
        figure, panels = pyplot.subplots(
            1, len(titles), figsize=(4 * len(titles), 3), layout="constrained", squeeze=False
        )
        for panel, title in zip(panels[0], titles, strict=True):
            for name, label in ((title, "training"), (VALIDATION_PREFIX + title, "validation")):
                if name in self.history:
                    panel.plot([epoch + 1 for epoch in self.epochs_by_name[name]], self[name], ".-", label=label)
            panel.set(xlabel="epoch", ylabel=title)
            panel.locator_params("x", integer=True)
            panel.grid(True, alpha=0.3)
            panel.legend()
        if filename is None:
            pyplot.show()
        else:
            figure.savefig(filename)
            pyplot.close(figure)
