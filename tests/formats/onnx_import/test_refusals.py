"""What a converter does not handle is refused by name."""

import pytest

from cntk_layers.formats.errors import FileFormatError
from cntk_layers.ops.onnx.size_expressions import evaluate_expression
from tests.formats.onnx_import.support import load_graph

HEADER = "g (float[N, 1, 4] x) => (float[N, ?, ?] y) <float[1, 1, 4] w = {1, 2, 3, 4}, int64[1] one = {1}>"


@pytest.mark.parametrize(
    ("nodes", "opset", "message"),
    [
        ("y = Resize<antialias = 1, axes = [2]>(x, , , one)", 21, "its attribute antialias=1 is not supported"),
        ("y = Add<broadcast = 1, axis = 0>(x, w)", 6, "its Add node .* its attribute axis=0 is not supported"),
        ("y = Relu<alpha = 0.1>(x)", 21, "version 14 of the op has no attribute 'alpha'"),
        ("y = HardSwish<alpha = 0.1>(x)", 21, "the op has no attribute 'alpha'"),
        ("y = Relu(x, w)", 21, "its Relu node .* its input 1 is not supported"),
        ("v, y = MaxPool<kernel_shape = [2]>(x)", 21, "its MaxPool node .* its output 1 is not supported"),
        ('y = Pad<mode = "mirror">(x, one)', 21, "its attribute mode='mirror' is not supported"),
        ("y = Tile(x, one, one)", 5, "version 1 of this op is not supported"),
        ("y = Gelu(x)", 13, "opset 13 does not have this op"),
        ("y = Relu(x)", 999, "its Relu node .* does not define opset 999"),
        ("y = local.Relu(x)", 21, "its Relu node .* this op is not supported"),
        ("y = Cast<to = 17>(x)", 21, "its Cast node .* float8_e4m3fn is not supported"),
        ("y = Relu(z)", 21, "its Relu node .* 'z' is not supported: it is not defined"),
        ("n = Constant<value_ints = [99999, 99999]>()\n y = ConstantOfShape(n)", 21, "a constant of more than"),
        (
            "n = Constant<value_int = 9007199254740993>()\n i = Cast<to = 7>(x)\n y = Equal(i, n)",
            21,
            r"exceeds 2\*\*53",
        ),
    ],
)
def test_a_node_is_refused_with_its_cause(nodes, opset, message):
    with pytest.raises(FileFormatError, match=message):
        load_graph(f"{HEADER} {{ {nodes} }}", opset)


def test_a_recursive_function_is_refused():
    with pytest.raises(FileFormatError, match="its Forever node"):
        load_graph(f"""{HEADER} {{ y = local.Forever(x) }}
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Forever (a) => (b) {{ b = local.Forever(a) }}""")


def test_a_size_expression_that_keeps_doubling_is_refused():
    steps = "\n".join(f"h{n} = Div(s{n}, three)\n s{n + 1} = Sub(h{n}, s{n})" for n in range(40))
    with pytest.raises(FileFormatError, match="size expression of more than"):
        load_graph(f"""g (float[N, W] x) => (int64[1] s40) <int64[1] three = {{3}}> {{
            width = Shape<start = 1>(x)
            s0 = Sub(width, three)
            {steps}
        }}""")


@pytest.mark.parametrize("expression", ["__import__('os')", "n.real", "9**9**9", "pow(n, 9)", "n +", "m"])
def test_a_stored_size_expression_is_only_arithmetic(expression):
    with pytest.raises(ValueError, match="the size expression"):
        evaluate_expression(expression, {"n": 3})
