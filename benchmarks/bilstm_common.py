"""What the benchmarks of bidirectional LSTMs share: timing each toolkit in its own process, and PyTorch's LSTM."""

import json
import math
import statistics
import subprocess
import sys
import time

#: PyTorch has two exact ways to run a bidirectional LSTM on ragged sequences.
TORCH_MODES = ("packed", "padded")


def add_timing_options(parser):
    parser.add_argument("--torch-python", help="a Python interpreter that has PyTorch")
    parser.add_argument("--seconds", type=float, default=3, help="the minimum time that each toolkit is measured for")
    parser.add_argument("--only", choices=["ours", *TORCH_MODES], help="time one toolkit, in this process")


def measure_steps(train_batch, batches, seconds):
    """Return the median milliseconds of a step, over passes that follow a warm-up pass."""
    durations = []
    while len(durations) < 4 or sum(durations[1:]) < seconds:
        start = time.perf_counter()
        losses = list(map(train_batch, batches))
        durations.append(time.perf_counter() - start)
        if not all(map(math.isfinite, losses)):
            raise SystemExit("the loss is not finite")
    return 1000 * statistics.median(durations[1:]) / len(batches)


def compare_toolkits(options, create_our_step, create_torch_step, batches):
    """Print each toolkit's time. A step takes a batch of Python lists and NumPy arrays, and returns its loss."""
    if options.only:
        train_batch = create_our_step() if options.only == "ours" else create_torch_step(options.only)
        print(json.dumps(measure_steps(train_batch, batches, options.seconds)))
        return

    def measure_toolkit(python, toolkit):
        return json.loads(subprocess.check_output([python, *sys.argv, "--only", toolkit]))

    own_time = measure_toolkit(sys.executable, "ours")
    print(f"ours: {own_time:.1f} ms a step", flush=True)
    for mode in TORCH_MODES if options.torch_python else ():
        torch_time = measure_toolkit(options.torch_python, mode)
        print(f"PyTorch, {mode}: {torch_time:.1f} ms a step; ratio {torch_time / own_time:.2f}", flush=True)


def create_torch_bilstm(mode, input_size, hidden_size):
    """Return a module and a function of ([batch, steps, size], lengths) that ignores the padding."""
    import torch
    from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

    if mode == "packed":
        lstm = torch.nn.LSTM(input_size, hidden_size, bidirectional=True)

        def run_packed(x, lengths):
            return pad_packed_sequence(lstm(pack_padded_sequence(x, lengths, True, False))[0], True)[0]

        return lstm, run_packed

    # Only padded input runs in oneDNN's fused kernel. The backward direction then needs each sequence reversed.
    lstms = torch.nn.ModuleList(torch.nn.LSTM(input_size, hidden_size, batch_first=True) for _ in range(2))

    def run_padded(x, lengths):
        steps = (lengths[:, None] - 1 - torch.arange(x.shape[1])) % x.shape[1]
        rows = (steps + x.shape[1] * torch.arange(len(x))[:, None]).flatten()

        def reverse_steps(values):
            return values.flatten(0, 1).index_select(0, rows).view(values.shape)

        return torch.cat([lstms[0](x)[0], reverse_steps(lstms[1](reverse_steps(x))[0])], -1)

    return lstms, run_padded
