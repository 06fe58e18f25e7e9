"""Records sequence models from both of PyTorch's ONNX exporters, with PyTorch's outputs for sequences of three lengths.

python scripts/record_pytorch_onnx_files.py

It needs torch, onnxscript and transformers. Each sequence is run alone, as a batch of one.
Inputs and outputs are stored without that batch axis.
"""

import json
import tempfile
import zipfile
from pathlib import Path

import torch
from record_onnx_files import ARCHIVE_DIRECTORY, remove_source_notes
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from transformers import BertConfig, BertModel

LENGTHS = (7, 2, 12)
TRACED_SIZES = {"batch": 3, "steps": 5, "source_steps": 6}
BERT_SIZES = {"hidden_size": 4, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
STEPS, TIME_MAJOR_STEPS, STATE = ("batch", "steps", 4), ("steps", "batch", 4), (2, "batch", 3)


class Model(nn.Module):
    """`compute(model, *inputs)` as a module. `inputs` maps each name to a shape in which strings are dynamic axes."""

    def __init__(self, compute, inputs, output_batch_axes=(0,), **layers):
        super().__init__()
        self.compute, self.inputs, self.output_batch_axes = compute, inputs, output_batch_axes
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self.compute(self, *inputs)


def create_input(name, shape, sizes):
    shape = [sizes.get(size, size) for size in shape]
    if name == "lengths":
        return torch.full(shape, sizes["steps"])
    if name == "is_padding":
        return torch.arange(sizes["steps"]).expand(shape) == 1
    return torch.randint(9, shape) if name == "ids" else torch.randn(shape)


def create_encoder(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, **options), 2, enable_nested_tensor=False)


def run_lstm_with_state(model, x, h0, c0):
    outputs, (h, c) = model.lstm(x, (h0, c0))
    return outputs, h, c


def run_packed_lstm(model, ids, lengths):
    packed = pack_padded_sequence(model.embed(ids), lengths, batch_first=True, enforce_sorted=model.is_sorted)
    outputs, (h, _) = model.lstm(packed)
    return pad_packed_sequence(outputs, batch_first=True)[0], torch.cat([h[0], h[1]], 1)


def create_packed_lstm(is_sorted):
    layers = {"embed": nn.Embedding(9, 4), "lstm": nn.LSTM(4, 3, batch_first=True, bidirectional=True)}
    model = Model(run_packed_lstm, {"ids": STEPS[:2], "lengths": ("batch",)}, (0, 0), **layers)
    model.is_sorted = is_sorted
    return model


def run_autoencoder(model, x):
    code = model.encoder(x)[1][0][-1]
    return model.decoder(code.unsqueeze(1).repeat(1, x.size(1), 1))[0]


def run_causal_language_model(model, ids):
    length = ids.size(1)
    mask = torch.triu(torch.full((length, length), float("-inf")), 1)
    return model.head(model.encoder(model.embed(ids) + model.position(torch.arange(length)), mask, is_causal=False))


def run_attention_pooling(model, x):
    states = model.gru(x)[0]
    return torch.bmm(torch.softmax(model.score(states), 1).transpose(1, 2), states).squeeze(1)


def run_flattened_tagger(model, x):
    states = model.lstm(x)[0]
    return model.head(states.reshape(-1, 3)).reshape(x.size(0), x.size(1), -1)


def run_last_step_lookup(model, x, lengths):
    return model.gru(x)[0][torch.arange(x.size(0)), lengths - 2]


def run_encoder_decoder(model, source, x):
    memory, state = model.encoder(source)
    queries = model.decoder(x, state)[0]
    return model.attention(queries, memory, memory)[0]


def create_lstm_with_head(head):
    return Model(lambda model, x: head(x, model.lstm(x)[0]), {"x": STEPS}, lstm=nn.LSTM(4, 3, batch_first=True))


def create_models():
    def create_gru():
        return nn.GRU(4, 4, batch_first=True)

    return {
        "transformer": Model(lambda m, x: m.encoder(x), {"x": STEPS}, encoder=create_encoder(batch_first=True)),
        "transformer_time_major": Model(
            lambda m, x: m.encoder(x), {"x": TIME_MAJOR_STEPS}, (1,), encoder=create_encoder()
        ),
        "transformer_padding_mask": Model(
            lambda m, x, is_padding: m.encoder(x, src_key_padding_mask=is_padding).mean(1),
            {"x": STEPS, "is_padding": STEPS[:2]},
            encoder=create_encoder(batch_first=True, norm_first=True, activation="gelu"),
        ),
        "causal_language_model": Model(
            run_causal_language_model,
            {"ids": STEPS[:2]},
            embed=nn.Embedding(9, 4),
            position=nn.Embedding(16, 4),
            encoder=create_encoder(batch_first=True),
            head=nn.Linear(4, 9),
        ),
        "bert": Model(
            lambda m, ids, is_padding: m.bert(ids, attention_mask=(~is_padding).long())[0],
            {"ids": STEPS[:2], "is_padding": STEPS[:2]},
            bert=BertModel(BertConfig(vocab_size=9, max_position_embeddings=16, **BERT_SIZES)),
        ),
        "lstm_with_state": Model(
            run_lstm_with_state,
            {"x": STEPS, "h0": STATE, "c0": STATE},
            (0, 1, 1),
            lstm=nn.LSTM(4, 3, 2, batch_first=True),
        ),
        "gru_with_state": Model(
            lambda m, x, h0: m.gru(x, h0),
            {"x": TIME_MAJOR_STEPS, "h0": STATE},
            (1, 1),
            gru=nn.GRU(4, 3, bidirectional=True),
        ),
        "packed_sorted": create_packed_lstm(True),
        "packed_unsorted": create_packed_lstm(False),
        "autoencoder": Model(
            run_autoencoder,
            {"x": STEPS},
            encoder=nn.LSTM(4, 3, batch_first=True),
            decoder=nn.LSTM(3, 4, batch_first=True),
        ),
        "attention_pooling": Model(run_attention_pooling, {"x": STEPS}, gru=create_gru(), score=nn.Linear(4, 1)),
        "flattened_tagger": Model(
            run_flattened_tagger, {"x": STEPS}, lstm=nn.LSTM(4, 3, batch_first=True), head=nn.Linear(3, 2)
        ),
        "last_step_lookup": Model(run_last_step_lookup, {"x": STEPS, "lengths": ("batch",)}, gru=create_gru()),
        "encoder_decoder": Model(
            run_encoder_decoder,
            {"source": ("batch", "source_steps", 4), "x": STEPS},
            encoder=create_gru(),
            decoder=create_gru(),
            attention=nn.MultiheadAttention(4, 2, batch_first=True),
        ),
        "strided_convolution": Model(
            lambda m, x: m.gru(m.pool(m.convolution(x.transpose(1, 2))).transpose(1, 2))[0],
            {"x": STEPS},
            convolution=nn.Conv1d(4, 4, 3, 2, 2),
            pool=nn.MaxPool1d(2),
            gru=create_gru(),
        ),
        "repeat": create_lstm_with_head(lambda x, states: states[:, -1:].repeat(1, x.size(1), 1)),
        "expand": create_lstm_with_head(lambda x, states: states[:, -1:].expand(-1, x.size(1), -1)),
        "slice_end": create_lstm_with_head(lambda x, states: states[:, : x.size(1) - 1]),
        "slice_start": create_lstm_with_head(lambda x, states: states[:, x.size(1) - 2 :].sum(1)),
        "first_half": create_lstm_with_head(lambda x, states: states[:, : x.size(1) // 2].sum(1)),
    }


def export_model(model, path, dynamo):
    inputs = tuple(create_input(name, shape, TRACED_SIZES) for name, shape in model.inputs.items())
    axes = {
        name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
        for name, shape in model.inputs.items()
    }
    options = {"dynamic_shapes": (tuple(axes.values()),), "verbose": False} if dynamo else {"dynamic_axes": axes}
    torch.onnx.export(model, inputs, path, input_names=list(axes), dynamo=dynamo, external_data=False, **options)


def run_sequences(model):
    feeds, outputs = {name: [] for name in model.inputs}, [[] for _ in model.output_batch_axes]
    for length in LENGTHS:
        sizes = {"batch": 1, "steps": length, "source_steps": 15 - length}
        inputs = [create_input(name, shape, sizes) for name, shape in model.inputs.items()]
        for (name, shape), tensor in zip(model.inputs.items(), inputs, strict=True):
            feeds[name].append(tensor.squeeze(shape.index("batch")).tolist())
        results = model(*inputs)
        results = results if isinstance(results, tuple) else [results]
        for output, result, axis in zip(outputs, results, model.output_batch_axes, strict=True):
            output.append(result.squeeze(axis).tolist())
    return {"feeds": feeds, "outputs": outputs}


def main():
    torch.manual_seed(0)
    archive_path = ARCHIVE_DIRECTORY / "onnx_by_pytorch_dynamic.zip"
    with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(archive_path, "w", zipfile.ZIP_LZMA) as archive:
        path = Path(directory) / "model.onnx"
        for name, model in create_models().items():
            case = json.dumps(run_sequences(model.eval()))
            # torch.export cannot trace packed sequences.
            for dynamo in (False,) if name.startswith("packed") else (False, True):
                export_model(model, path, dynamo)
                archive.writestr(name + "_dynamo" * dynamo + ".onnx", remove_source_notes(path))
                archive.writestr(name + "_dynamo" * dynamo + ".json", case)


if __name__ == "__main__":
    main()
