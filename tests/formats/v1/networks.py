"""Small version 1 files in the layouts that BrainScript wrote. This file keeps to Python 3.6."""

import numpy as np

from tests.formats.v1.writer import CHW, NetworkWriter, pack, pack_shape, pack_strings

#: Name -> the bytes of a file.
FILES = {}
#: One file of each network. CNTK 2.7 also saved these as version 2.
RESAVED_NAMES = []


def register_network(*versions, dtype=np.float32):
    def register(add_nodes):
        for version in versions:
            writer = NetworkWriter(version, dtype)
            add_nodes(writer)
            name = f"{add_nodes.__name__}_{np.dtype(dtype)}_{version}"
            FILES[name] = writer.serialize()
        RESAVED_NAMES.append(name)
        return add_nodes

    return register


@register_network(*range(1, 32))
def image_classifier(writer):
    """Flattened weights, and the nodes whose payloads changed most often."""
    x, label = writer.add_input("features", [6, 5, 2]), writer.add_input("label", [4])
    maps = writer.add_convolution(
        "conv", writer.add_parameter("kernel", [3, 12]), x, [3, 2, 1], [2, 1, 1], [True], 3, True
    )
    maps = writer.add_node("RectifiedLinear", "relu", writer.add_batch_normalization("norm", maps, 3))
    maps = writer.add_node("Dropout", "drop", maps, payload=writer.select(16, pack("QQ", 5, 0)))
    product = writer.add_times("z.product", writer.add_parameter("W", [4, 45]), maps)
    z = writer.add_node("Plus", "z", product, writer.add_parameter("b", [4, 1]))
    loss = writer.add_node("CrossEntropyWithSoftmax", "ce", label, z)
    errors = writer.add_node("ErrorPrediction", "errs", label, z)
    writer.groups.update(FeatureNodes=[x], CriterionNodes=[loss], EvalNodes=[errors], OutputNodes=[z, x, loss])


@register_network(1, 2, 3, 4, 31)
@register_network(2, 31, dtype=np.float64)
def recurrence(writer):
    """The delay's payload precedes the first matrix, which gives the precision before version 7."""
    projected = writer.add_times("projected", writer.add_parameter("W", [3, 2]), writer.add_input("x", [2]))
    for name, type_name, offset in (("forward", "Delay", 1), ("backward", "FutureValue", 2)):
        delayed = writer.add_delay("a." + name, name.upper(), [3], offset, type_name)
        recurrent = writer.add_times(name + ".product", writer.add_parameter(name + ".H", [3, 3]), delayed)
        writer.add_node("Tanh", name, writer.add_node("Plus", name + ".sum", projected, recurrent))
    writer.add_node("RowStack", "both", "forward", "backward", payload=writer.select(3, pack("i", 1)))


@register_network(5)
def normalization_revisions(writer):
    x = writer.add_input("x", [3])
    for revision in range(0x10001, 0x10005):
        writer.add_batch_normalization(f"norm{revision:x}", x, 3, False, revision)


@register_network(5, 21, 23)
def windows(writer):
    """Per-axis lists that are shorter than the input's rank, and explicit padding."""
    x = writer.add_input("x", [6, 5, 2])
    writer.add_convolution("short", writer.add_parameter("W1", [3, 18]), x, [3, 3], [2], [True], 3)
    writer.add_convolution(
        "padded", writer.add_parameter("W2", [3, 18]), x, [3, 3, 2], [1, 1, 2], [False], 3, pad=[1, 2, 0]
    )
    writer.add_convolution("full", writer.add_parameter("kernel", [2, 2, 2, 3]), x, [2, 2, 2], [1], [False], 3)
    writer.add_node("Pooling", "max", x, payload=writer.pack_window([3, 3], [2], [True], pool_kind=1))
    writer.add_node("Pooling", "mean", x, payload=writer.pack_window([2, 3], [2, 1], [False], pool_kind=2, pad=[1, 1]))
    for type_name in ("MaxPooling", "AveragePooling"):
        writer.add_node(type_name, type_name, x, payload=pack("IiQQQ", 3, CHW, 2, 1, 2))


@register_network(10)
def statistics(writer):
    x = writer.add_input("x", [3, 2])
    moments = [
        writer.add_node(name, name, x, payload=b"\1" + writer.pack_random_matrix(name, [6]))
        for name in ("Mean", "InvStdDev")
    ]
    # CNTK drops the name of this node, so it has none.
    writer.add_node("PerDimMeanVarNormalization", "__v2libuid__normalized__v2libname__", x, *moments)


@register_network(14)
def losses(writer):
    """Without a sequence axis, since CNTK's Logistic adds a loss for the padding of sequences."""
    sizes = {"x": 3, "label": 4, "flag": 1, "positive": 1}
    axis_name = writer.add_node("DynamicAxis", "__noSequenceAxis")
    x, label, flag, weight = (writer.add_input(name, [size], axis_name) for name, size in sizes.items())
    z = writer.add_times("z", writer.add_parameter("W", [4, 3]), x)
    probability = writer.add_node("Sigmoid", "p", writer.add_times("logit", writer.add_parameter("v", [1, 4]), z))
    writer.add_node("SquareError", "B", label, z)
    writer.add_node("SquareError", "row_and_column", writer.add_input("row", [1, 4], axis_name), z)
    writer.add_node("ClassificationError", "_top1", label, z, writer.add_scalar("one", 1))
    writer.add_node("ClassificationError", "a", label, z, writer.add_scalar("two", 2))
    writer.add_node("Logistic", "logistic", flag, probability)
    writer.add_node("Logistic", "weighted", flag, probability, weight)


@register_network(2, 3, 22, 24, 25, 27)
def static_axes(writer):
    x = writer.add_input("x", [4, 3])
    writer.add_node("DiagTimes", "scaled", writer.add_parameter("diagonal", [4, 1]), writer.add_input("y", [4]))
    for type_name in ("LogSoftmax", "SumElements", "SumColumnElements", "Pass"):
        writer.add_node(type_name, type_name, x)
    writer.add_node("Transpose", "transposed", x, payload=writer.select(3, pack("ii", 2, 1)))
    for index, bounds in enumerate([(1, 2), (-2, 2), (-3, 1)]):
        payload = writer.select(22, pack("i", 1)) + pack("qq", *bounds) + writer.select(3, pack("i", 2))
        writer.add_node("RowSlice", f"slice{index}", x, payload=payload + writer.select(27, pack("i", 1)))
    for index, (begin, end, shape) in enumerate([(0, 0, [2, 0]), (1, 2, [2, 2]), (2, 0, [1, 3]), (1, 1, [1])]):
        writer.add_node("Reshape", f"reshape{index}", x, payload=pack("ii", begin, end) + pack_shape(shape))
    for axis_number, operation in ((2, "Plus"), (1, "LogSum"), (0, "Max"), (-2, "Sum")):
        payload = writer.select(27, pack("i", 1)) + pack("i", axis_number) + pack_strings(operation)
        writer.add_node("ReduceElements", operation, x, payload=payload + writer.select(24, pack("?", axis_number)))


@register_network(10, 11)
def selection(writer):
    x = writer.add_input("x", [3], type_name="SparseInputValue")
    embedded = writer.add_times("embedded", writer.add_parameter("E", [2, 3]), x)
    where = writer.add_node(
        "Where", "where", writer.add_input("flag", [1]), payload=writer.select(11, pack_strings("kept"))
    )
    indices = writer.add_node("PackedIndex", "indices", embedded, where)
    gathered = writer.add_node("GatherPacked", "gathered", indices, embedded)
    writer.groups.update(OutputNodes=[gathered])
    writer.add_node("ScatterPacked", "scattered", "flag", indices, gathered)


@register_network(1)
def image_shape_encoding(writer):
    x = writer.add_node("InputValue", "x", payload=pack("QQQQQ", 24, 0, 4, 3, 2))
    writer.add_node("Plus", "sum", x, writer.add_parameter("b", [2, 4, 3]))
