"""The everyday workloads in PyTorch, with fused Adam. Its batches are padded or packed ahead of time."""

from collections.abc import Callable
from typing import NamedTuple

import everyday_workloads as everyday
import numpy as np
import torch
import torch.nn.functional as F
from bilstm_common import create_torch_bilstm
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_sequence
from workloads import Workload


class Sequences(NamedTuple):
    padded: Tensor
    packed: PackedSequence
    flat: Tensor
    lengths: Tensor
    mask: Tensor
    #: The index of each of the flat rows among the padded ones.
    positions: Tensor


def convert_data(data: list[np.ndarray] | np.ndarray, device: str) -> Sequences | Tensor:
    if isinstance(data, np.ndarray):
        tensor = torch.from_numpy(data).to(device)
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
    rows, lengths = [torch.from_numpy(each).to(device) for each in data], torch.tensor(list(map(len, data)))
    mask = (torch.arange(lengths.max()) < lengths[:, None]).to(device)
    positions = mask.flatten().nonzero()[:, 0]
    return Sequences(pad_sequence(rows, True), pack_sequence(rows, False), torch.cat(rows), lengths, mask, positions)


class RecurrentModel(nn.Module):
    def __init__(self, sizes: tuple[int, ...], mode: str) -> None:
        super().__init__()
        self.embed, self.dense = nn.Embedding(*sizes[:2]), nn.Linear(*sizes[2:])
        self.lstm, self.dropout = nn.LSTM(*sizes[1:3], batch_first=True), nn.Dropout(everyday.DROPOUT_RATE)
        self.is_packed = mode == "packed"

    def forward(self, x: Sequences, y: Sequences | Tensor) -> Tensor:
        is_tagger = isinstance(y, Sequences)
        embedded = self.embed(x.packed.data if self.is_packed else x.padded)
        embedded = self.dropout(embedded) if is_tagger else embedded
        states, (last, _) = self.lstm(PackedSequence(embedded, *x.packed[1:]) if self.is_packed else embedded)
        if is_tagger:
            rows, y = (states.data, y.packed.data) if self.is_packed else (states.flatten(0, 1)[x.positions], y.flat)
        else:
            rows = last[0] if self.is_packed else states[torch.arange(len(states)), x.lengths - 1]
        return F.cross_entropy(self.dense(self.dropout(rows)), y)


class ConvolutionalTextModel(nn.Module):
    def __init__(self, sizes: tuple[int, ...], mode: str) -> None:
        super().__init__()
        self.embed, self.dense = nn.Embedding(*sizes[:2]), nn.Linear(len(everyday.FILTER_SIZES) * sizes[2], sizes[3])
        self.filters = nn.ModuleList(nn.Conv1d(*sizes[1:3], n, padding=n // 2) for n in everyday.FILTER_SIZES)

    def forward(self, x: Sequences, y: Tensor) -> Tensor:
        """As is usual, the padding takes part in the maximum."""
        embedded = self.embed(x.padded).mT
        maxima = torch.cat([convolve(embedded).max(-1).values for convolve in self.filters], 1).relu()
        return F.cross_entropy(self.dense(F.dropout(maxima, everyday.DROPOUT_RATE)), y)


class TransformerBlock(nn.Module):
    """In the mode "unpadded", only attention sees padding. That is faster than `nn.TransformerEncoderLayer`."""

    def __init__(self, width: int, mode: str) -> None:
        super().__init__()
        self.project, self.merge = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)),
            nn.Linear(width, width),
        )
        layers = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(True), nn.Linear(4 * width, width)
        self.feed_forward, self.dropout = nn.Sequential(*layers), nn.Dropout(everyday.DROPOUT_RATE)
        self.is_unpadded = mode == "unpadded"

    def forward(self, rows: Tensor, x: Sequences) -> Tensor:
        projected = self.project(rows)
        if self.is_unpadded:
            projected = projected.new_zeros(x.mask.numel(), projected.shape[1]).index_copy_(0, x.positions, projected)
        heads = projected.view(*x.mask.shape, 3, everyday.HEAD_COUNT, -1).permute(2, 0, 3, 1, 4)
        attended = (
            F.scaled_dot_product_attention(*heads, x.mask[:, None, None]).transpose(1, 2).flatten(2).flatten(0, 1)
        )
        rows = rows + self.dropout(self.merge(attended[x.positions] if self.is_unpadded else attended))
        return rows + self.dropout(self.feed_forward(rows))


class TransformerModel(nn.Module):
    def __init__(self, sizes: tuple[int, ...], mode: str) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(*sizes[:2]), nn.Parameter(torch.zeros(100, sizes[1]))
        self.blocks = nn.ModuleList(TransformerBlock(sizes[1], mode) for _ in range(everyday.BLOCK_COUNT))
        self.dense, self.is_unpadded = nn.Linear(*sizes[1:]), mode == "unpadded"

    def forward(self, x: Sequences, y: Sequences) -> Tensor:
        rows = (self.embed(x.padded) + self.positions[: x.padded.shape[1]]).flatten(0, 1)
        rows = rows[x.positions] if self.is_unpadded else rows
        for block in self.blocks:
            rows = block(rows, x)
        return F.cross_entropy(self.dense(rows if self.is_unpadded else rows[x.positions]), y.flat)


class CtcModel(nn.Module):
    def __init__(self, sizes: tuple[int, ...], mode: str) -> None:
        super().__init__()
        self.lstm, self.run_lstm = create_torch_bilstm(mode, *sizes[:2])
        self.dense = nn.Linear(2 * sizes[1], sizes[2])

    def forward(self, x: Sequences, y: Sequences) -> Tensor:
        log_probabilities = self.dense(self.run_lstm(x.padded, x.lengths)).log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(log_probabilities, y.flat, x.lengths, y.lengths, reduction="sum") / len(x.lengths)


class SeparableModel(nn.Module):
    def __init__(self, sizes: tuple[int, ...], mode: str) -> None:
        super().__init__()

        def convolve(width: int, next_width: int, size: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
            convolution = nn.Conv2d(width, next_width, size, stride, size // 2, groups=groups, bias=False)
            return [convolution, nn.BatchNorm2d(next_width), nn.ReLU(True)]

        layers = convolve(3, sizes[0], 3)
        for index, (width, next_width) in enumerate(zip(sizes, sizes[1:-1], strict=False)):
            layers += convolve(width, width, 3, 2 - index % 2, width) + convolve(width, next_width, 1)
        self.layers = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(*sizes[-2:]))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.layers(x), y)


class TransposedModel(nn.Module):
    def __init__(self, sizes: tuple[int, ...], mode: str) -> None:
        super().__init__()
        pairs = zip(sizes, sizes[1:], strict=False)
        layers = [layer for a, b in pairs for layer in (nn.ConvTranspose2d(a, b, 4, 2, 1), nn.ReLU(True))]
        self.layers = nn.Sequential(*layers[:-1], nn.Tanh())

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(self.layers(x), y, reduction="sum") / len(x)


MODELS = {
    "adamtagger": RecurrentModel,
    "classifier": RecurrentModel,
    "textconv": ConvolutionalTextModel,
    "transformer": TransformerModel,
    "ctc": CtcModel,
    "separable": SeparableModel,
    "transposed": TransposedModel,
}


def prepare(workload: Workload, mode: str, gpu: bool) -> Callable[[int], float]:
    """A function that trains on the first minibatches, and waits for the last loss."""
    (mode, precision), device = mode.split(), "cuda" if gpu else "cpu"
    torch.set_flush_denormal(True)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = gpu
    model = MODELS[workload.model](workload.sizes, mode).to(device, memory_format=torch.channels_last)
    compute_loss = torch.compile(model) if mode == "compiled" else model
    optimizer = torch.optim.Adam(model.parameters(), everyday.LEARNING_RATE, fused=True)
    feeds = [[convert_data(data, device) for data in pair] for pair in everyday.draw_minibatches(workload)]

    def run_steps(count: int) -> float:
        for x, y in feeds[:count]:
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
                loss = compute_loss(x, y)
            loss.backward()
            if workload.model in ("adamtagger", "ctc"):
                nn.utils.clip_grad_norm_(model.parameters(), everyday.MAX_GRADIENT_NORM, foreach=True)
            optimizer.step()
        return loss.item()

    return run_steps
