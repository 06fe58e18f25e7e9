"""Times a Transformer's training step, and greedy and beam decoding, beside PyTorch. Each runs in its own process.

The model is a causal language model of pre-norm blocks. PyTorch gets its fused attention kernel, linear layers that
skip the padding, and a key-value cache for decoding.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

TOKENS, HEADS, BLOCKS, GENERATED = 1000, 4, 2, 32


class Workload(NamedTuple):
    size: int
    sequences: int
    #: Training draws lengths from this range. Decoding has none, and generates `GENERATED` tokens in `beams`.
    lengths: tuple[int, int] | None = None
    beams: int = 1


WORKLOADS = {
    "train-small": Workload(64, 32, (4, 24)),
    "train-large": Workload(256, 32, (8, 120)),
    "train-long": Workload(128, 4, (512, 512)),
    "greedy-one": Workload(128, 1),
    "greedy-batch": Workload(128, 64),
    "beam": Workload(128, 16, beams=5),
}


def texts(workload: Workload) -> list[list[np.ndarray]]:
    assert workload.lengths
    rng = np.random.default_rng(0)
    lengths = rng.integers(*workload.lengths, (4, workload.sequences), endpoint=True)
    return [[rng.integers(TOKENS, size=length + 1) for length in minibatch] for minibatch in lengths]


def with_cntk(workload: Workload) -> Callable[[], Any]:
    import cntk as C
    from cntk.decoding import Decoder
    from cntk.layers import Dense, Embedding, For, PositionalEmbedding, Sequential, TransformerBlock

    history, labels = (C.sequence.input_variable(TOKENS, is_sparse=True) for _ in range(2))
    blocks = For(range(BLOCKS), lambda: TransformerBlock(workload.size, HEADS, causal=True))
    logits = Sequential([Embedding(workload.size), PositionalEmbedding(workload.size, 512), blocks, Dense(TOKENS)])
    logits = logits(history)
    if workload.lengths is None:
        decoder = Decoder(logits, history, max_length=GENERATED)
        return lambda: decoder.beam_search(prompts=[[n] for n in range(workload.sequences)], width=workload.beams)
    trainer = C.Trainer(logits, (C.cross_entropy_with_softmax(logits, labels), None), C.sgd(logits.parameters, 0.01))
    parts = {history: slice(-1), labels: slice(1, None)}
    minibatches = itertools.cycle(
        {variable: C.Value.one_hot([text[part].tolist() for text in own], TOKENS) for variable, part in parts.items()}
        for own in texts(workload)
    )
    return lambda: trainer.train_minibatch(next(minibatches)) and trainer.previous_minibatch_loss_average


def with_torch(workload: Workload) -> Callable[[], Any]:
    import torch
    import torch.nn.functional as F
    from torch import nn

    size, items, beams = workload.size, workload.sequences, workload.beams
    embed, place, score = nn.Embedding(TOKENS, size), nn.Embedding(512, size), nn.Linear(size, TOKENS)
    blocks: Any = [nn.TransformerEncoderLayer(size, HEADS, 4 * size, 0, norm_first=True) for _ in range(BLOCKS)]

    def logits(tokens: Any, steps: Any, attend: Callable[[int, Any], Any]) -> Any:
        x = embed(tokens) + place(steps)
        for index, block in enumerate(blocks):
            parts = F.linear(block.norm1(x), block.self_attn.in_proj_weight, block.self_attn.in_proj_bias)
            x = x + block.self_attn.out_proj(attend(index, parts.view(len(x), 3, HEADS, -1)).flatten(1))
            x = x + block.linear2(block.linear1(block.norm2(x)).relu())
        return score(x)

    @torch.inference_mode()
    def decode() -> Any:
        caches = torch.zeros(BLOCKS, 2, items * beams, HEADS, GENERATED, size // HEADS)
        tokens, scores = torch.arange(items).repeat_interleave(beams)[:, None], torch.full((items, beams), -torch.inf)
        scores[:, 0] = 0

        def attend(index: int, parts: Any) -> Any:
            caches[index, :, :, :, step] = parts[:, 1:].swapaxes(0, 1)
            return F.scaled_dot_product_attention(parts[:, 0, :, None], *caches[index, ..., : step + 1, :])

        for step in range(GENERATED):
            gains = logits(tokens[:, -1], torch.tensor(step), attend).log_softmax(-1)
            scores, best = (scores.view(-1, 1) + gains).view(items, -1).topk(beams)
            if beams > 1:
                parents = (best // TOKENS + beams * torch.arange(items)[:, None]).flatten()
                tokens, caches[..., : step + 1, :] = tokens[parents], caches[..., : step + 1, :][:, :, parents]
            tokens = torch.cat([tokens, best.view(-1, 1) % TOKENS], 1)
        return tokens.tolist()

    if workload.lengths is None:
        return decode
    optimizer = torch.optim.SGD(nn.ModuleList([embed, place, score, *blocks]).parameters(), 0.01)
    minibatches = itertools.cycle(texts(workload))

    def train() -> float:
        own = next(minibatches)
        lengths = torch.tensor([len(text) - 1 for text in own])
        rows, steps = (torch.arange(int(lengths.max())) < lengths[:, None]).nonzero().T

        def attend(index: int, parts: Any) -> Any:
            padded = parts.new_zeros(items, int(lengths.max()), *parts.shape[1:]).index_put_((rows, steps), parts)
            return F.scaled_dot_product_attention(*padded.permute(2, 0, 3, 1, 4), is_causal=True)[rows, :, steps]

        tokens, labels = (torch.from_numpy(np.concatenate([t[n : len(t) - 1 + n] for t in own])) for n in (0, 1))
        loss = F.cross_entropy(logits(tokens, steps, attend), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return train


def milliseconds(run: Callable[[], Any], seconds: float) -> float:
    """The median time of a call, taken four calls at a time after a warm-up."""
    times: list[float] = []
    while len(times) < 5 or sum(times[2:]) < seconds:
        start = time.perf_counter()
        for _ in range(4):
            run()
        times.append(time.perf_counter() - start)
    return 250 * statistics.median(times[2:])


def main() -> None:
    toolkits = {"ours": with_cntk, "torch": with_torch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--torch-python", default=sys.executable, help="a Python interpreter that has PyTorch")
    parser.add_argument("--only", choices=toolkits, help="time one toolkit, in this process")
    options = parser.parse_args()
    if options.only:
        print(*(milliseconds(toolkits[options.only](WORKLOADS[name]), options.seconds) for name in options.workloads))
        return
    arguments = [__file__, *options.workloads, "--seconds", str(options.seconds), "--only"]
    commands = [sys.executable, *arguments, "ours"], [options.torch_python, *arguments, "torch"]
    ours, theirs = (map(float, subprocess.check_output(command).split()) for command in commands)
    print("| workload | ours, ms | PyTorch, ms | ratio |\n|---|---|---|---|")
    for name, own, other in zip(options.workloads, ours, theirs, strict=True):
        print(f"| {name} | {own:.1f} | {other:.1f} | {other / own:.1f} |")


if __name__ == "__main__":
    main()
