"""The workloads in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import workloads
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence, pad_sequence

IGNORED = -100


def by_step(ids: Any, embed: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
    """The embedded rows of each step, from packed or padded sequences."""
    if isinstance(ids, PackedSequence):
        return embed(ids.data).split(ids.batch_sizes.tolist())
    return embed(ids.clamp(min=0)).unbind()


class Tagger(nn.Module):
    """Takes packed sequences or, where padding cannot change the answer, padded ones for the fused kernels."""

    def __init__(self, model: str, sizes: tuple[int, ...], is_sparse: bool) -> None:
        super().__init__()
        directions = 2 if model == "bitagger" else 1
        self.embed = nn.Embedding(sizes[0], sizes[1], sparse=is_sparse)
        kind = nn.GRU if model == "gru" else nn.LSTM
        self.recur = kind(sizes[1], sizes[2], len(sizes) - 3, bidirectional=directions == 2)
        self.score = nn.Linear(directions * sizes[2], sizes[-1])

    def forward(self, x: Any, y: Any) -> Tensor:
        if isinstance(x, PackedSequence):
            return self.score(self.recur(PackedSequence(self.embed(x.data), *x[1:]))[0].data)
        return self.score(self.recur(self.embed(x))[0]).flatten(0, 1)


class NormalisedLstm(nn.Module):
    def __init__(self, words: int, embedding: int, hidden: int, classes: int, wrap: Callable[[Any], Any]) -> None:
        super().__init__()
        self.embed, self.from_input = nn.Embedding(words, embedding), nn.Linear(embedding, 4 * hidden)
        self.from_state, self.normalise = nn.Linear(hidden, 4 * hidden, bias=False), nn.LayerNorm(4 * hidden)
        self.score, self.step = nn.Linear(hidden, classes), wrap(self._step)

    def _step(self, h: Tensor, c: Tensor, projected: Tensor) -> tuple[Tensor, Tensor]:
        write, candidate, forget, read = self.normalise(projected + self.from_state(h)).chunk(4, -1)
        c = forget.sigmoid() * c + write.sigmoid() * candidate.tanh()
        return read.sigmoid() * c.tanh(), c

    def forward(self, x: Any, y: Any) -> Tensor:
        steps = by_step(x, lambda ids: self.from_input(self.embed(ids)))
        h = c = steps[0].new_zeros(len(steps[0]), self.score.in_features)
        outputs = []
        for rows in steps:
            h, c = self.step(h[: len(rows)], c[: len(rows)], rows)
            outputs.append(h)
        return self.score(torch.cat(outputs))


class Seq2Seq(nn.Module):
    def __init__(self, letters: int, embedding: int, hidden: int, classes: int, wrap: Callable[[Any], Any]) -> None:
        super().__init__()
        self.embed, self.embed_target = nn.Embedding(letters, embedding), nn.Embedding(classes, embedding)
        self.encode, self.cell = nn.LSTM(embedding, hidden), nn.LSTMCell(embedding + hidden, hidden)
        self.key, self.query = (nn.Linear(hidden, hidden // 2, bias=False) for _ in range(2))
        self.energy, self.score = nn.Linear(hidden // 2, 1, bias=False), nn.Linear(hidden, classes)
        self.step = wrap(self._step)

    def _step(self, h: Tensor, c: Tensor, previous: Tensor, keys: Tensor, values: Tensor, padding: Tensor) -> Any:
        weights = (self.energy((keys + self.query(h)[:, None]).tanh()) + padding).softmax(1)
        return self.cell(torch.cat([previous, (weights.mT @ values)[:, 0]], -1), (h, c))

    def _encoded(self, x: Any, y: Any) -> tuple[Tensor, Tensor]:
        """The encoder's states in the order of the targets, and which of them are real."""
        if not isinstance(x, PackedSequence):
            return self.encode(self.embed(x.clamp(min=0)))[0].transpose(0, 1).contiguous(), x.T >= 0
        encoded, lengths = pad_packed_sequence(self.encode(PackedSequence(self.embed(x.data), *x[1:]))[0], True)
        is_real = (torch.arange(encoded.shape[1]) < lengths[:, None]).to(encoded.device)
        return encoded[y.sorted_indices], is_real[y.sorted_indices]

    def forward(self, x: Any, y: Any) -> Tensor:
        encoded, is_real = self._encoded(x, y)
        padding = torch.where(is_real, 0, -1e30)[..., None]
        keys = self.key(encoded)
        h = c = encoded.new_zeros(len(encoded), encoded.shape[2])
        previous, outputs = encoded.new_zeros(len(encoded), self.embed.embedding_dim), []
        for embedded in by_step(y, self.embed_target):
            h, c = self.step(*(part[: len(embedded)] for part in (h, c, previous, keys, encoded, padding)))
            previous = embedded
            outputs.append(h)
        return self.score(torch.cat(outputs))


def convolve(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(convolve(inputs, outputs, 3, stride), nn.ReLU(True), convolve(outputs, outputs))
        self.shortcut = convolve(inputs, outputs, 1, 2) if stride == 2 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.path(x) + self.shortcut(x)).relu_()


def feed_forward(model: str, sizes: tuple[int, ...]) -> nn.Module:
    layers: list[nn.Module] = []
    if model == "embedding":
        layers = [nn.Embedding(*sizes[:2], sparse=True)]
    elif model == "resnet20":
        widths = [sizes[0], *(size for size in sizes[:-1] for _ in range(3))]
        layers = [convolve(3, sizes[0]), nn.ReLU(True), *map(Residual, widths, widths[1:])]
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    elif model == "convnet":
        channels = 3
        for width, count in [(sizes[0], 2), (sizes[1], 2), (sizes[1], 3)]:
            for _ in range(count):
                layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(True)]
                channels = width
            layers.append(nn.MaxPool2d(2))
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * channels, sizes[-1]))
    else:
        for inputs, outputs in zip(sizes, sizes[1:-1], strict=False):
            layers += [nn.Linear(inputs, outputs), nn.Sigmoid() if model == "wide" else nn.ReLU(True)]
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:]))


def graphed(step: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """The whole training step as one CUDA graph for each shape of minibatch."""
    graphs: dict[Any, Any] = {}

    def replay(x: Tensor, y: Tensor) -> Tensor:
        if (x.shape, y.shape) not in graphs:
            inputs, graph, stream = (x.cuda(), y.cuda()), torch.cuda.CUDAGraph(), torch.cuda.Stream()
            with torch.cuda.stream(stream):
                for _ in range(3):
                    step(*inputs)
            with torch.cuda.graph(graph, stream=stream):
                graphs[x.shape, y.shape] = graph, inputs, step(*inputs).detach()
        graph, inputs, loss = graphs[x.shape, y.shape]
        for held, given in zip(inputs, (x, y), strict=True):
            held.copy_(given, non_blocking=True)
        graph.replay()
        return loss

    return replay


def prepare(workload: workloads.Workload, mode: str, gpu: bool) -> Callable[[int], float]:
    """A function that trains on the first minibatches, and waits for the last loss."""
    mode, _, precision = mode.partition(" ")
    device, model, sizes = "cuda" if gpu else "cpu", workload.model, workload.sizes
    torch.set_flush_denormal(True)
    # JAX multiplies in TF32 on GPUs that have it.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = gpu
    is_sequence = model in workloads.SEQUENCE_MODELS
    if model in ("normlstm", "seq2seq"):
        wrap = (lambda step: torch.compile(step, dynamic=True)) if mode == "compiled" else lambda step: step
        net = (NormalisedLstm if model == "normlstm" else Seq2Seq)(*sizes, wrap).to(device)
    elif is_sequence:
        net = Tagger(model, sizes, sizes[0] > 2000 and not gpu).to(device)
    else:
        net = feed_forward(model, sizes).to(device, memory_format=torch.channels_last)

    def loss_of(x: Any, y: Any) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16", cache_enabled=mode != "graphed"):
            scores = net(x, y) if is_sequence else net(x)
            return F.cross_entropy(scores, y.data.flatten(), reduction="sum", ignore_index=IGNORED)

    if mode == "compiled" and not is_sequence:
        loss_of = torch.compile(loss_of, mode="reduce-overhead" if gpu else None)

    def as_input(data: Any, padding: int) -> Any:
        if not is_sequence:
            tensor = torch.from_numpy(data)
            return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
        tensors = [torch.from_numpy(ids) for ids in data]
        if mode not in ("padded", "graphed"):
            return pack_sequence(tensors, False)
        padded = pad_sequence(tensors, False, padding)
        if mode == "graphed":
            # A graph has one shape, so lengths go in buckets.
            most = max(len(labels) for _, labels in minibatches)
            return F.pad(padded, (0, most - len(tensors), 0, -len(padded) % 8), value=padding)
        return padded

    minibatches = workloads.minibatches(workload)
    feeds = [(as_input(x, IGNORED if model == "seq2seq" else 0), as_input(y, IGNORED)) for x, y in minibatches]
    has_sparse = any(isinstance(module, nn.Embedding) and module.sparse for module in net.modules())
    optimiser = torch.optim.SGD(net.parameters(), workloads.RATE, fused=not has_sparse)

    def step(x: Any, y: Any) -> Tensor:
        optimiser.zero_grad()
        loss = loss_of(x.to(device, non_blocking=gpu), y.to(device, non_blocking=gpu))
        loss.backward()
        optimiser.step()
        return loss

    train = graphed(step) if mode == "graphed" else step

    def run_steps(count: int) -> float:
        for x, y in feeds[:count]:
            loss = train(x, y)
        return loss.item()

    return run_steps
