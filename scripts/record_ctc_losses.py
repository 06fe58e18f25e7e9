"""Records PyTorch's CTC losses and their gradients, in float64, to tests/sequences/ctc_losses.npz.

python scripts/record_ctc_losses.py

It needs torch. The file also holds the inputs, as the concatenated steps of all sequences.
"""

from pathlib import Path

import numpy as np
import torch

PATH = Path(__file__).resolve().parent.parent / "tests" / "sequences" / "ctc_losses.npz"
CLASS_COUNT, BLANK = 5, 2
#: The number of frames, and the labels or their number. Some are empty, repeat, barely fit, or do not fit.
CASES = [(7, [0, 1, 3]), (4, []), (5, [1, 1, 1]), (4, [1, 1, 1]), (1, [4]), (2, [0, 1, 3]), (40, 16), (150, 47)]


def main() -> None:
    rng = np.random.default_rng(0)
    tokens = [token for token in range(CLASS_COUNT) if token != BLANK]
    labels = [rng.choice(tokens, each) if isinstance(each, int) else np.array(each, int) for _, each in CASES]
    frame_counts, label_counts = [count for count, _ in CASES], list(map(len, labels))
    logits = 3 * rng.standard_normal((sum(frame_counts), CLASS_COUNT), np.float32)
    variable = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    padded = torch.nn.utils.rnn.pad_sequence(list(variable.log_softmax(1).split(frame_counts)))
    arguments = padded, torch.tensor(np.concatenate(labels)), frame_counts, label_counts, BLANK, "none"
    losses = torch.nn.functional.ctc_loss(*arguments)
    # Without zero_infinity, the gradient of an infinite loss is NaN.
    torch.nn.functional.ctc_loss(*arguments, zero_infinity=True).sum().backward()
    np.savez_compressed(
        PATH,
        logits=logits,
        frame_counts=frame_counts,
        labels=np.concatenate(labels),
        label_counts=label_counts,
        blank=BLANK,
        losses=losses.detach().numpy(),
        gradients=variable.grad.numpy(),
    )


if __name__ == "__main__":
    main()
