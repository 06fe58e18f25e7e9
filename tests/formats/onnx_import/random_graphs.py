"""Random ONNX graphs that compute with the sizes of their input, `x[batch, steps, 2]`."""

import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

FEATURE_COUNT = 2
INT64_MAX = 2**63 - 1


class RandomGraph:
    """Each transformation maps a tensor of shape (batch, some length, features) to another."""

    def __init__(self, seed):
        self.random, self.generator = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.initializers, self.sequences = [], [], ["x"]
        self.add_transformations()

    def add_node(self, op_type, *operands, **attributes):
        inputs = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in operands]
        self.nodes.append(helper.make_node(op_type, inputs, [f"{op_type}_{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def add_constant(self, value):
        array = np.asarray(value, np.float32 if np.asarray(value).dtype.kind == "f" else np.int64)
        self.initializers.append(numpy_helper.from_array(array, f"constant_{len(self.initializers)}"))
        return self.initializers[-1].name

    def draw_weights(self, *shape):
        return self.generator.uniform(-0.5, 0.5, shape)

    def get_size(self, x, axis=1):
        return self.add_node("Shape", x, start=axis, end=axis + 1)

    def join_sizes(self, *sizes):
        return self.add_node("Concat", *sizes, axis=0)

    def draw_size(self, depth=2):
        """An integer of either sign."""
        if depth == 0 or self.random.random() < 0.25:
            is_constant = self.random.random() < 0.3
            constant = [self.random.choice([-128, -3, -1, 0, 1, 2, 103, 128])]
            return self.add_constant(constant) if is_constant else self.get_size(self.random.choice(self.sequences))
        op_type = self.random.choice(["Add", "Sub", "Min", "Max", "Div", "Mod", "Mul", "Neg", "Where"])
        left = self.draw_size(depth - 1)
        if op_type == "Neg":
            return self.add_node(op_type, left)
        if op_type == "Where":
            condition = self.add_node(self.random.choice(["Less", "Equal", "GreaterOrEqual"]), left, [5])
            return self.add_node(op_type, condition, self.draw_size(depth - 1), left)
        right = [self.random.choice([-3, 2, 3])] if op_type in ("Div", "Mod", "Mul") else self.draw_size(depth - 1)
        return self.add_node(op_type, left, right)

    def draw_length(self, limit):
        return self.add_node("Add", self.add_node("Mod", self.draw_size(), [limit]), [1])

    def create_positions(self, x):
        return self.add_node("Range", 0, self.add_node("Squeeze", self.get_size(x), [0]), 1)

    def slice_steps(self, x):
        step = self.random.choice([1, 1, 1, 2, -1, -3])
        open_end = [INT64_MAX if step > 0 else -INT64_MAX]
        start, end = self.random.choice([(self.draw_size(), open_end), ([0 if step > 0 else -1], self.draw_size())])
        return self.add_node("Slice", x, start, end, [1], [step])

    def concatenate_steps(self, x):
        return self.add_node("Concat", *self.random.sample([x, self.random.choice(self.sequences)], 2), axis=1)

    def pad_steps(self, x):
        pads = self.join_sizes(self.draw_length(3), [self.random.randrange(3)])
        return self.add_node("Pad", x, pads, 0.5, [1], mode=self.random.choice(["constant", "edge", "wrap"]))

    def tile_steps(self, x):
        return self.add_node("Tile", x, self.join_sizes([1], self.draw_length(2), [1]))

    def repeat_step(self, x):
        step = self.add_node("Gather", x, [self.random.choice([0, -1])], axis=1)
        return self.add_node("Expand", step, self.join_sizes([1], self.draw_length(200), [1]))

    def add_positions(self, x):
        positions = self.add_node("Cast", self.create_positions(x), to=TensorProto.FLOAT)
        return self.add_node("Add", x, self.add_node("Unsqueeze", self.add_node("Sin", positions), [1]))

    def add_size(self, x):
        size = self.add_node("Cast", self.draw_size(), to=TensorProto.FLOAT)
        return self.add_node("Add", x, self.add_node("Div", size, 100.0))

    def subtract_reduction(self, x):
        op_type = self.random.choice(["ReduceMean", "ReduceMax", "ReduceMin", "ReduceLogSumExp"])
        return self.add_node("Sub", x, self.add_node(op_type, x, [1]))

    def accumulate_steps(self, x):
        flags = {name: self.random.randrange(2) for name in ("exclusive", "reverse")}
        return self.add_node("Mul", self.add_node("CumSum", x, 1, **flags), 0.1)

    def multiply_flat_rows(self, x):
        rows = self.add_node("Reshape", x, [-1, FEATURE_COUNT])
        products = self.add_node("Gemm", rows, self.draw_weights(FEATURE_COUNT, FEATURE_COUNT))
        return self.add_node("Reshape", products, self.add_node("Shape", x), allowzero=1)

    def convolve_steps(self, x):
        options = {"strides": [self.random.choice([1, 2])], "pads": [2, self.random.randrange(2)]}
        channels = self.add_node("Transpose", x, perm=[0, 2, 1])
        if self.random.random() < 0.5:
            result = self.add_node("Conv", channels, self.draw_weights(FEATURE_COUNT, FEATURE_COUNT, 3), **options)
        else:
            result = self.add_node("MaxPool", channels, kernel_shape=[3], ceil_mode=self.random.randrange(2), **options)
        return self.add_node("Transpose", result, perm=[0, 2, 1])

    def attend(self, x):
        memory = self.random.choice(self.sequences)
        scores = self.add_node("MatMul", x, self.add_node("Transpose", memory, perm=[0, 2, 1]))
        if self.random.random() < 0.5:
            minus_infinity = self.add_node("Expand", -np.inf, self.join_sizes(self.get_size(x), self.get_size(memory)))
            scores = self.add_node("Add", scores, self.add_node("Trilu", minus_infinity, 1))
        return self.add_node("MatMul", self.add_node("Softmax", scores), memory)

    def run_recurrence(self, x):
        weights = [self.draw_weights(1, FEATURE_COUNT, FEATURE_COUNT) for _ in range(2)]
        options = {"hidden_size": FEATURE_COUNT, "direction": self.random.choice(["forward", "reverse"])}
        states = self.add_node("RNN", self.add_node("Transpose", x, perm=[1, 0, 2]), *weights, **options)
        return self.add_node("Transpose", self.add_node("Squeeze", states, [1]), perm=[1, 0, 2])

    def add_transformations(self):
        transformations = [self.slice_steps, self.slice_steps, self.concatenate_steps, self.pad_steps, self.tile_steps]
        transformations += [self.repeat_step, self.add_positions, self.add_size, self.subtract_reduction, self.attend]
        transformations += [self.accumulate_steps, self.multiply_flat_rows, self.convolve_steps, self.run_recurrence]
        for transform in self.random.choices(transformations, k=self.random.randint(2, 4)):
            self.sequences.append(transform(self.sequences[-1]))

    def make_model(self, output_name):
        """The nodes up to the one that computes this output."""
        nodes = self.nodes[: [node.output[0] for node in self.nodes].index(output_name) + 1]
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", "steps", FEATURE_COUNT])
        y = helper.make_tensor_value_info(output_name, TensorProto.FLOAT, [None] * 3)
        graph = helper.make_graph(nodes, "random", [x], [y], self.initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
