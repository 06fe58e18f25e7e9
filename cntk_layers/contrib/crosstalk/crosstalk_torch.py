"""Crosstalk for PyTorch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from cntk_layers.contrib.crosstalk import layouts
from cntk_layers.contrib.crosstalk.base import Crosstalk
from cntk_layers.contrib.crosstalk.layouts import Conv2DArgs, Conv2DAttr, DictParameterType, EmbedAttr, RnnArgs, RnnAttr


def _to_array(tensor: Any) -> Any:
    return None if tensor is None else tensor.numpy(force=True).copy()


def _assign(pairs: Iterable[tuple[Any, Any]]) -> None:
    checked = layouts.reshape_to_targets(pairs)
    with torch.no_grad():
        for tensor, value in checked:
            tensor.copy_(torch.tensor(value))


def _get_tensors(weights: Any) -> Mapping[str, Any]:
    """A dict of tensors as it is; a linear layer's weights as `Dense` names and holds them."""
    if not isinstance(weights, torch.nn.Linear):
        return weights
    return {"W": weights.weight.T} | ({} if weights.bias is None else {"b": weights.bias})


def _set_convolution(layer: Any, args: Conv2DArgs, attr: Conv2DAttr) -> None:
    _assign(layouts.match_by_key(Conv2DArgs(layer.weight, layer.bias)._asdict(), args._asdict()))


def _get_lstm_tensors(layer: Any, attr: RnnAttr) -> list[list[Any]]:
    if layer.num_layers != 1 or not layer.bias or layer.proj_size or layer.bidirectional != attr.bidirectional:
        raise ValueError(f"{layer} is not one layer of {attr}, with biases and without a projection")
    names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    suffixes = ("_l0", "_l0_reverse")[: layouts.count_lstm_directions(attr)]
    return [[getattr(layer, name + suffix) for name in names] for suffix in suffixes]


def _get_rnn(layer: Any, attr: RnnAttr) -> RnnArgs:
    tensors = [part for w, h, b1, b2 in _get_lstm_tensors(layer, attr) for part in (w, h, b1 + b2)]
    return RnnArgs(*(layouts.swap_gates(_to_array(tensor)).T for tensor in tensors))


def _set_rnn(layer: Any, args: Sequence[Any], attr: RnnAttr) -> None:
    pairs: list[tuple[Any, Any]] = []
    for index, tensors in enumerate(_get_lstm_tensors(layer, attr)):
        w, h, b = (layouts.swap_gates(np.transpose(array)) for array in args[3 * index : 3 * index + 3])
        pairs += zip(tensors, (w, h, b, np.zeros_like(b)), strict=True)
    _assign(pairs)


class TorchCrosstalk(Crosstalk):
    """Watches tensors, dicts of them, layers' weights, and modules, whose value is their latest output."""

    def __init__(self) -> None:
        self._hooks: list[Any] = []
        self._latest: dict[Any, Any] = {}
        super().__init__()
        self.register_funcs(
            torch.nn.Parameter, lambda p, value, attr: _assign([(p, value)]), lambda p, attr: _to_array(p)
        )
        self.register_funcs(torch.Tensor, getter=lambda tensor, attr: _to_array(tensor))
        self.register_funcs(torch.nn.Module, getter=self._get_output)
        self.register_funcs(
            DictParameterType,
            lambda weights, values, attr: _assign(layouts.match_by_key(_get_tensors(weights), values)),
            lambda weights, attr: {key: _to_array(tensor) for key, tensor in _get_tensors(weights).items()},
        )
        self.register_funcs(
            Conv2DAttr,
            _set_convolution,
            lambda layer, attr: layouts.to_convolution_args(_to_array(layer.weight), _to_array(layer.bias), attr),
        )
        self.register_funcs(RnnAttr, _set_rnn, _get_rnn)
        self.register_funcs(
            EmbedAttr,
            lambda layer, vectors, attr: _assign([(layer.weight, layouts.stack_table(vectors, attr))]),
            lambda layer, attr: layouts.split_table(_to_array(layer.weight), attr),
        )

    def watch(self, var: Any, name: str, var_type: Any = None, attr: Any = None) -> None:
        """As `Crosstalk.watch`. A module without a `var_type` is watched for its output."""
        super().watch(var, name, var_type, attr)
        if self.vars[name].var_type is torch.nn.Module:
            self._hooks.append(var.register_forward_hook(self._store_output))

    def reset(self) -> None:
        """As `Crosstalk.reset`; it also takes its hooks off the watched modules."""
        super().reset()
        self._latest.clear()
        while self._hooks:
            self._hooks.pop().remove()

    def _store_output(self, module: Any, inputs: Any, output: Any) -> None:
        # Recurrent modules also return their last states.
        if type(output) is tuple:
            output = output[0]
        if isinstance(output, torch.nn.utils.rnn.PackedSequence):
            self._latest[module] = [_to_array(sequence) for sequence in torch.nn.utils.rnn.unpack_sequence(output)]
        else:
            self._latest[module] = _to_array(output)

    def _get_output(self, module: Any, attr: Any) -> Any:
        if module not in self._latest:
            raise RuntimeError(f"{type(module).__name__} has no output yet; run the model after watching it")
        return self._latest[module]


instance = TorchCrosstalk()
