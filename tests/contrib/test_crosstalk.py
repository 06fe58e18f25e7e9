import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cntk_layers as C
from cntk_layers.contrib import crosstalk
from cntk_layers.contrib.crosstalk.crosstalk_cntk import CNTKCrosstalk, DictParameterType, find_func_param
from cntk_layers.layers import LSTM, Recurrence
from tests.support import ragged


@pytest.fixture
def ours(tmp_path):
    side = CNTKCrosstalk()
    side.set_workdir(tmp_path / "work")
    return side


def test_values_are_saved_by_pass_and_compared(ours):
    weight = C.parameter(2, 1)
    ours.watch(weight, "../layer/W")
    ours.watch(weight + 1, "sum")
    ours.save_all_params()
    assert [path.name for path in ours.work_dir.iterdir()] == ["0_..%2Flayer%2FW.npy"]
    ours.assign("../layer/W", [3, 4])
    assert not ours.compare("../layer/W") and ours.compare("../layer/W", atol=3)
    ours.load_all_params()
    assert_array_equal(ours.fetch("sum"), [2, 2])
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        ours.assign("../layer/W", [1, 2, 3])
    ours.next_pass()
    with pytest.raises(FileNotFoundError):
        ours.load_all_params()


def test_cudnn_weights_are_split_as_the_original_does(ours):
    weights = C.parameter(init=np.arange(32, dtype=np.float32).reshape(32, 1))
    stack = C.optimized_rnnstack(C.sequence.input_variable(1), weights, 1, 1, True, "lstm")
    ours.watch(stack, "rnn", crosstalk.RnnAttr, crosstalk.RnnAttr(True, "lstm", 1, 1, 0))
    args = ours.fetch("rnn")
    assert args.fw_H.tolist() == [[4, 6, 5, 7]] and args.bw_b.tolist() == [52, 56, 54, 58]
    ours.assign("rnn", args)
    assert weights.value.ravel().tolist() == [*range(16), 36, 38, 40, 42, 0, 0, 0, 0, 52, 54, 56, 58, 0, 0, 0, 0]


def test_find_func_param():
    layer = C.layers.Dense(2)(C.input_variable(3))
    assert find_func_param(layer, name="b") is layer.b and find_func_param(layer, shape=(3, 2)) is layer.W
    assert find_func_param(layer, name="c", allow_not_found=True) is None


@pytest.mark.slow
@pytest.mark.parametrize("from_torch", [True, False])
def test_weights_move_between_pytorch_and_us(ours, from_torch):
    torch = pytest.importorskip("torch")
    from cntk_layers.contrib.crosstalk.crosstalk_torch import TorchCrosstalk

    theirs, nn = TorchCrosstalk(), torch.nn
    theirs.set_workdir(ours.work_dir)
    steps, image, word = C.sequence.input_variable(3), C.input_variable((2, 5, 5)), C.input_variable(3, is_sparse=True)
    lstm = C.splice(Recurrence(LSTM(4))(steps), Recurrence(LSTM(4), go_backwards=True)(steps))
    convolution, dense = C.layers.Convolution2D((3, 2), 4)(image), C.layers.Dense(2)(C.layers.Embedding(5)(word))
    embedding = dense.root_function.inputs[-1].owner
    modules = [nn.LSTM(3, 4, bidirectional=True), nn.Conv2d(2, 4, (3, 2)), nn.Embedding(3, 5), nn.Linear(5, 2)]
    kinds = [
        (crosstalk.RnnAttr, crosstalk.RnnAttr(True, "lstm", 3, 4, 0)),
        (crosstalk.Conv2DAttr, crosstalk.Conv2DAttr((3, 2), 4)),
        (crosstalk.EmbedAttr, crosstalk.EmbedAttr(["a", "b", "c"], 3)),
        (DictParameterType, None),
    ]
    layers = [lstm, convolution, embedding, dense]
    for index, (layer, module, kind) in enumerate(zip(layers, modules, kinds, strict=True)):
        ours.watch({"W": dense.W, "b": dense.b} if layer is dense else layer, f"weights {index}", *kind)
        theirs.watch(module, f"weights {index}", *kind)
        ours.watch(layer, f"output {index}")
        theirs.watch(module, f"output {index}")
    source, target = (theirs, ours) if from_torch else (ours, theirs)
    source.save_all_params()
    assert not any(target.compare(f"weights {index}") for index in range(4))
    target.load_all_params()

    sequences, (images,) = ragged([4, 2], 3), ragged([2], (2, 5, 5))
    modules[0](nn.utils.rnn.pack_sequence([torch.tensor(item) for item in sequences]))
    modules[1](torch.tensor(images))
    modules[3](modules[2](torch.tensor([2, 0])))
    theirs.save_all()
    ours.set_data({steps: sequences, image: images, word: [2, 0]})
    assert [name for name in ours.vars if not ours.compare(name, atol=1e-5)] == []
