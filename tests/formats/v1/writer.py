"""Writes version 1 model files. It also runs under CNTK 2.7, so it keeps to Python 3.6.

Shapes and per-axis lists are in the file's order, the reverse of Python's.
"""

import struct
import zlib

import numpy as np

HWC, CHW = 0, 1


def pack(layout, *values):
    return struct.pack("<" + layout, *values)


def pack_strings(*texts):
    return "".join(text + "\0" for text in texts).encode("utf-16-le")


def pack_names(names):
    return pack("Q", len(names)) + pack_strings(*names)


def pack_shape(shape):
    return pack("I" * (1 + len(shape)), len(shape), *shape)


def pack_flags(flags):
    return pack("Q" + "?" * len(flags), len(flags), *flags)


class NetworkWriter:
    """Each `add_` method appends a node and returns its name."""

    def __init__(self, version=31, dtype=np.float32):
        self.version, self.dtype = version, np.dtype(dtype)
        self.nodes = []
        self.groups = {role + "Nodes": [] for role in ("Feature", "Label", "Criterion", "Eval", "Output")}

    def select(self, first_version, data, older_data=b""):
        return data if self.version >= first_version else older_data

    def pack_matrix(self, body, kind=b"d", storage_format=0):
        head = kind + pack_strings("BMAT") + pack("Q", self.dtype.itemsize) + pack_strings("unnamed")
        return head + pack("i", storage_format) + body + pack_strings("EMAT")

    def pack_random_matrix(self, name, shape, low=-1):
        values = np.random.RandomState(zlib.crc32(name.encode())).uniform(low, 1, int(np.prod(shape)))
        return self.pack_dense_matrix(values, shape[0])

    def pack_dense_matrix(self, values, row_count=1):
        return self.pack_matrix(
            pack("QQ", row_count, len(values) // row_count) + np.asarray(values, self.dtype).tobytes()
        )

    def add_node(self, type_name, name, *inputs, payload=b""):
        self.nodes.append((name, type_name, inputs, payload))
        return name

    def add_input(self, name, shape, axis_name="", type_name="InputValue", multiplier=0):
        payload = pack("QQ", int(np.prod(shape)), 0) + pack_shape(shape)
        payload += self.select(8, pack("I", 1) + pack_strings(axis_name)) + self.select(10, pack("f", multiplier))
        return self.add_node(type_name, name, payload=payload)

    def add_parameter(self, name, shape, multiplier=1, low=-1, matrix=None):
        older_head = pack("?QQ", multiplier != 0, 0, 1) + pack_shape(shape)
        if len(shape) == 2:
            older_head = pack("?QQ", multiplier != 0, *shape)
        head = self.select(3, pack("f", multiplier) + pack_shape(shape), older_head)
        matrix = matrix or self.pack_random_matrix(name, shape, low)
        return self.add_node("LearnableParameter", name, payload=head + matrix)

    def add_scalar(self, name, value, shape=(1, 1)):
        return self.add_parameter(name, shape, multiplier=0, matrix=self.pack_dense_matrix([value]))

    def add_times(self, name, weights, x, type_name="Times"):
        payload = self.select(3, pack("Q", 1)) + self.select(12, pack("i", -1))
        return self.add_node(type_name, name, weights, x, payload=payload)

    def add_delay(self, name, x, shape, offset=1, type_name="PastValue"):
        payload = pack("i", offset) + self.select(4, pack_shape(shape), pack("QQ", shape[0], 0))
        return self.add_node(type_name, name, x, payload=payload + self.select(2, self.dtype.type(0.25).tobytes()))

    def pack_window(self, shape, strides, auto_padding, map_count=1, pool_kind=0, layout=CHW, pad=(0,)):
        payload = pack_shape(shape) + pack_shape([map_count]) + pack_shape(strides) + pack_flags([True])
        payload += pack_flags(auto_padding) + pack_shape(pad) * 2 + pack("iiQ", pool_kind, layout, 0)
        return (
            payload
            + self.select(9, b"\0")
            + self.select(20, pack_shape([0]))
            + bytes((self.version >= 21) + (self.version >= 23))
        )

    def add_convolution(self, name, weights, x, shape, strides, auto_padding, map_count, is_2d=False, **options):
        payload = self.pack_window(shape, strides, auto_padding, map_count, **options) + pack("?", is_2d)
        if self.version < 5:
            payload = pack("QQQQIi?Q", *shape[:2], *strides[:2], map_count, CHW, auto_padding[0], 0)
        return self.add_node("Convolution", name, weights, x, payload=payload + self.select(18, pack_shape([1])))

    def add_batch_normalization(self, name, x, size, spatial=True, revision=0x10004):
        inputs = [x, self.add_parameter(name + ".scale", [size, 1]), self.add_parameter(name + ".bias", [size, 1])]
        inputs += [self.add_parameter(name + role, [size, 1], 0, low=0.5) for role in (".mean", ".variance")]
        if self.version >= 19:
            inputs.append(self.add_scalar(name + ".count", 7, [1]))
        payload = pack("?ddi?d?" if self.version == 19 else "?ddiQd?", spatial, 100, 0, CHW, 1, 0.01, True)
        if self.version < 6:
            payload = pack("ii??d", revision, revision, True, spatial, 100)
            payload += pack("iQ", CHW, 1) * (revision >= 0x10002) + pack("d?", 0.01, True) * (revision >= 0x10003)
        return self.add_node("BatchNormalization", name, *inputs, payload=payload)

    def serialize(self):
        nodes = sorted(self.nodes, key=lambda node: node[0].lower())
        precision = self.select(7, pack_strings("float" if self.dtype == np.float32 else "double"))
        chunks = [pack_strings("BCN")]
        chunks.append(self.select(2, pack_strings("BVersion") + pack("Q", self.version) + pack_strings("EVersion")))
        chunks += [pack("Q", len(nodes)), pack_strings("BNodeList")]
        chunks += [precision + pack_strings(type_name, name) + payload for name, type_name, _, payload in nodes]
        chunks.append(pack_strings("ENodeList", "BRelation"))
        chunks += [pack_strings(name) + pack_names(inputs) for name, _, inputs, _ in nodes]
        chunks.append(pack_strings("ERelation", "BRootNodes"))
        for group, names in self.groups.items():
            chunks.append(pack_strings("B" + group) + pack_names(names) + pack_strings("E" + group))
        return b"".join(chunks) + pack_strings("ERootNodes", "ECN")
