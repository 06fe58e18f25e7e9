"""The workloads in Flax, jitted with donated weights. Sequences are padded to a few bucket sizes."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import workloads


def lstm_update(gates: jax.Array, c: jax.Array) -> Any:
    write, candidate, forget, read = jnp.split(gates, 4, -1)
    c = nn.sigmoid(forget) * c + nn.sigmoid(write) * nn.tanh(candidate)
    h = nn.sigmoid(read) * nn.tanh(c)
    return (h, c), h


class NormalisedStep(nn.Module):
    @nn.compact
    def __call__(self, state: Any, projected: jax.Array) -> Any:
        return lstm_update(nn.LayerNorm()(projected + nn.Dense(projected.shape[-1], False)(state[0])), state[1])


class AttentionStep(nn.Module):
    @nn.compact
    def __call__(self, state: Any, projected: jax.Array, memory: Any) -> Any:
        keys, values, real = memory
        energy = nn.Dense(1, False)(nn.tanh(keys + nn.Dense(keys.shape[-1], False)(state[0])[:, None]))
        context = (nn.softmax(jnp.where(real[..., None], energy, -1e30), 1) * values).sum(1)
        both = jnp.concatenate([state[0], context], -1)
        return lstm_update(projected + nn.Dense(projected.shape[-1], False)(both), state[1])


class Model(nn.Module):
    model: str
    sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array, y: jax.Array) -> jax.Array:
        sizes = self.sizes
        if self.model in workloads.SEQUENCE_MODELS:
            x = self.sequences(x, y)
        elif self.model in workloads.IMAGE_MODELS:
            x = self.images(x.transpose(0, 2, 3, 1))
        elif self.model == "embedding":
            x = nn.Embed(*sizes[:2])(x)
        else:
            for size in sizes[1:-1]:
                x = (nn.sigmoid if self.model == "wide" else nn.relu)(nn.Dense(size)(x))
        return nn.Dense(sizes[-1])(x)

    def images(self, x: jax.Array) -> jax.Array:
        def convolve(x: jax.Array, channels: int, size: int = 3, stride: int = 1) -> jax.Array:
            return nn.BatchNorm(False)(nn.Conv(channels, (size, size), stride, use_bias=False)(x))

        if self.model == "convnet":
            for width, count in [(self.sizes[0], 2), (self.sizes[1], 2), (self.sizes[1], 3)]:
                for _ in range(count):
                    x = nn.relu(nn.Conv(width, (3, 3))(x))
                x = nn.max_pool(x, (2, 2), (2, 2))
            return x.reshape(len(x), -1)
        x = nn.relu(convolve(x, self.sizes[0]))
        for channels in np.repeat(self.sizes[:-1], 3).tolist():
            stride = channels // x.shape[-1]
            shortcut = convolve(x, channels, 1, 2) if stride == 2 else x
            x = nn.relu(shortcut + convolve(nn.relu(convolve(x, channels, 3, stride)), channels))
        return x.mean((1, 2))

    def sequences(self, ids: jax.Array, targets: jax.Array) -> jax.Array:
        words, embedding, hidden, *_ = self.sizes
        x, real = nn.Embed(words, embedding)(ids), ids >= 0
        scan = functools.partial(nn.scan, variable_broadcast="params", split_rngs={"params": False}, out_axes=1)
        start = (jnp.zeros((len(x), hidden)),) * 2
        if self.model == "normlstm":
            return scan(NormalisedStep, in_axes=1)()(start, nn.Dense(4 * hidden)(x))[1]
        for size in self.sizes[2:-1]:
            cell = nn.GRUCell if self.model == "gru" else nn.OptimizedLSTMCell
            if self.model == "bitagger":
                x = nn.Bidirectional(nn.RNN(cell(size)), nn.RNN(cell(size)))(x, seq_lengths=real.sum(1))
            else:
                x = nn.RNN(cell(size))(x)
        if self.model != "seq2seq":
            return x
        previous = jnp.pad(nn.Embed(self.sizes[-1], embedding)(targets), [(0, 0), (1, 0), (0, 0)])[:, :-1]
        memory = nn.Dense(hidden // 2, False)(x), x, real
        return scan(AttentionStep, in_axes=(1, nn.broadcast))()(start, nn.Dense(4 * hidden)(previous), memory)[1]


def padded(data: Any) -> np.ndarray:
    if isinstance(data, np.ndarray):
        return data
    count, longest = len(data), max(map(len, data))
    table = np.full((count + -count % (2 if count < 16 else 8), longest + -longest % 8), -1)
    for row, ids in zip(table, data, strict=False):
        row[: len(ids)] = ids
    return table


def prepare(workload: workloads.Workload, mode: str, gpu: bool) -> Callable[[int], float]:
    """A function that trains on the first minibatches, and waits for the last loss."""
    model = Model(workload.model, workload.sizes)
    feeds = [(padded(inputs), padded(labels)) for inputs, labels in workloads.minibatches(workload)]
    variables = jax.jit(model.init)(jax.random.key(0), *feeds[0])

    @functools.partial(jax.jit, donate_argnums=0)
    def step(variables: Any, x: jax.Array, y: jax.Array) -> Any:
        def loss_of(params: Any) -> Any:
            scores, statistics = model.apply({**variables, "params": params}, x, y, mutable=["batch_stats"])
            losses = optax.softmax_cross_entropy_with_integer_labels(scores, y)
            return jnp.where(y >= 0, losses, 0).sum(), statistics

        (loss, statistics), gradients = jax.value_and_grad(loss_of, has_aux=True)(variables["params"])
        params = jax.tree.map(lambda w, g: w - workloads.RATE * g, variables["params"], gradients)
        return {**statistics, "params": params}, loss

    def run_steps(count: int) -> float:
        nonlocal variables
        for x, y in feeds[:count]:
            variables, loss = step(variables, x, y)
        return float(loss)

    return run_steps
