"""Records the tests' ONNX files from other exporters, each with inputs and the outputs that its exporter gave.

python scripts/record_onnx_files.py pytorch
ORIGINAL_PYTHON scripts/record_onnx_files.py cntk
"""

import json
import sys
import tempfile
import zipfile
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent / "tests" / "formats"
ARCHIVE_DIRECTORY = TESTS / "onnx_import"
CNTK_MODELS = """perceptron residual convolutional bidirectional_gru stacked_rnn activations double_precision""".split()


def create_sequence_models(catalogue):
    """Models that CNTK writes with Scan nodes, or with cuts and fillings of the sequence axis."""
    C, L, S, steps = catalogue.C, catalogue.L, catalogue.S, catalogue.steps

    def own_cell(**options):
        dense = L.Dense(3)
        return L.Recurrence(lambda h, x: C.tanh(dense(h) + x), **options)(steps(3))

    def shifted(x):
        mixed = S.past_value(x, 0.5) + S.future_value(x, 2, 2) * S.is_first(x)
        return S.softmax(mixed) + S.broadcast_as(S.last(x), x)

    def criterion():
        scores, labels = L.Dense(3)(L.Recurrence(L.LSTM(4))(steps(2))), steps(3, "labels")
        return C.cross_entropy_with_softmax(scores, labels) + C.times(C.hardmax(scores), catalogue.weights(3, 1))

    return {
        "own_cell": own_cell,
        "own_cell_backwards": lambda: own_cell(go_backwards=True, initial_state=0.3),
        "own_fold": lambda: L.Dense(2)(L.Fold(C.element_max)(steps(3))),
        "shifted": lambda: shifted(steps(3)),
        "sequential_convolution": lambda: L.Convolution(3, 2, sequential=True, pad=True)(steps(4)),
        "criterion": criterion,
        "selection": lambda: S.gather(steps(2), steps(1, "flag")),
        "one_hot": lambda: C.one_hot(catalogue.static(2, "index"), 5, axis=0),
    }


def record_cntk_cases(path):
    sys.path.insert(0, str(TESTS))
    import catalogue

    extra = create_sequence_models(catalogue)
    catalogue.MODELS.update(extra)
    for name in CNTK_MODELS + list(extra):
        function = catalogue.build(name)
        function.save(str(path), catalogue.C.ModelFormat.ONNX)
        feeds = {v.name: [part.tolist() for part in catalogue.feed(v)] for v in function.arguments}
        yield name, feeds, catalogue.evaluate(function)


def record_pytorch_cases(path):
    import torch
    from torch import nn

    class Recurrent(nn.Module):
        def __init__(self, cell, is_tagger):
            super().__init__()
            self.embed, self.cell, self.is_tagger = nn.Embedding(9, 3), cell, is_tagger
            self.out = nn.Linear(4 * (1 + cell.bidirectional), 2)

        def forward(self, x):
            states = self.cell(self.embed(x))[0]
            return self.out(states if self.is_tagger else states[:, -1])

    def convolutional():
        stem = [nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1, ceil_mode=True)]
        middle = [nn.Conv2d(4, 4, 2, 1, 2, groups=2), nn.GELU(), nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), nn.AvgPool2d(2)]
        return nn.Sequential(*stem, *middle, nn.Flatten(), nn.LayerNorm(98), nn.Linear(98, 3), nn.LogSoftmax(-1))

    def images(batch, _):
        return torch.randn(batch, 3, 12, 12)

    def words(batch, steps):
        return torch.randint(9, (batch, steps))

    torch.manual_seed(0)
    cases = {
        "convolutional": (convolutional(), images),
        "resizing": (nn.Sequential(nn.Upsample(scale_factor=1.5), nn.Upsample((7, 23), mode="bilinear")), images),
        "lstm": (Recurrent(nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), False), words),
        "gru": (Recurrent(nn.GRU(3, 4, batch_first=True), True), words),
    }
    for name, (module, data) in cases.items():
        for dynamo in (False, True):
            torch.onnx.export(module.eval(), (data(2, 5),), path, input_names=["x"], dynamo=dynamo, external_data=False)
            x = data(3, 7)
            yield name + "_dynamo" * dynamo, {"x": x.tolist()}, [module(x).tolist()]


def main(exporter):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.onnx"
        with zipfile.ZipFile(ARCHIVE_DIRECTORY / f"onnx_by_{exporter}.zip", "w", zipfile.ZIP_LZMA) as archive:
            for name, feeds, outputs in {"cntk": record_cntk_cases, "pytorch": record_pytorch_cases}[exporter](path):
                archive.writestr(
                    name + ".onnx", remove_source_notes(path) if exporter == "pytorch" else path.read_bytes()
                )
                archive.writestr(name + ".json", json.dumps({"feeds": feeds, "outputs": outputs}))


def remove_source_notes(path):
    """PyTorch notes the source file of every node."""
    import onnx

    model = onnx.load(path)
    for item in (model.graph, *model.graph.node):
        item.ClearField("metadata_props")
        item.ClearField("doc_string")
    return model.SerializeToString()


if __name__ == "__main__":
    main(*sys.argv[1:])
