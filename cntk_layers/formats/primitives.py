"""CNTK's primitive ops: their codes, and how their attributes are stored."""

from __future__ import annotations

from cntk_layers.formats import fields as f
from cntk_layers.formats.fields import ABSENT, Field
from cntk_layers.formats.onnx_op_fields import ONNX_OP_FIELDS

# In the order of their codes, five to a line.
PRIMITIVES = tuple(
    """
    Negate Sigmoid Tanh ReLU Exp
    Log Sqrt Floor Abs Reciprocal
    Softmax Hardmax TransposeAxes Where Slice
    Dropout Reshape Pooling SumAll Plus
    Minus ElementTimes Equal NotEqual Less
    LessEqual Greater GreaterEqual PackedIndex GatherPacked
    ScatterPacked Times TransposeTimes Convolution SquaredError
    CrossEntropyWithSoftmax ClassificationError PastValue FutureValue ReduceElements
    BatchNormalization Clip Select Splice Combine
    RandomSample RandomSampleInclusionFrequency ROIPooling Logistic OptimizedRNNStack
    ReconcileDynamicAxis LogSoftmax LogPlus CosDistance Sin
    Cos Pass Block Unpooling LambdaRank
    NDCG EditDistanceError NoOp LabelsToGraph StopGradient
    ELU ForwardBackward CosDistanceWithNegativeSamples OneHotOp Pow
    ToSequenceOp ToSequenceLikeOp UnpackSequenceOp Assign Gather
    StableSigmoid RandomDistribution Sinh Cosh UnpackBatchAxis
    ToBatchAxis Asin Acos Pad Crop
    Atanh Asinh TopK Squeeze ConstantOp
    LatticeSequenceWithSoftmax Cast EyeLikeOp CustomProxyOp StraightThrough
    Tan Atan ConvolutionSequenceShape
    """.split()
)
CODES = {name: code for code, name in enumerate(PRIMITIVES)}

#: Ops that CNTK lacks. They are stored as user functions of this module, so only we can open such a file.
OWN_OPS, OWN_MODULE = ("CTCLoss", "PackedBinaryConvolution", *ONNX_OP_FIELDS), "cntk_layers"

#: Files list the operands of these from right to left.
REVERSED_OPERANDS = frozenset({"Times", "TransposeTimes", "Gather"})

_REDUCTIONS = f.make_choice_codec("Sum", "Mean", "Max", "Min", "Prod", "LogSum", "Argmax", "Argmin")
#: Version 1 files, and their conversions by CNTK, may call a sum "Plus".
REDUCTION_NAME = f.Codec(_REDUCTIONS.encode, lambda name: _REDUCTIONS.decode("Sum" if str(name) == "Plus" else name))

_RANDOM = (Field("rngSeed", f.INTEGER, default=ABSENT), Field("rngOffset", f.COUNT, default=0))
_SAMPLING = (Field("numSamples", f.POSITIVE), Field("allowDuplicates", f.BOOL), *_RANDOM)
_DELAY = (Field("offset", f.COUNT),)
_POOLING_TYPE = Field("poolingType", f.make_choice_codec(0, 1), default=0)
_SLIDING = (
    Field("strides", f.STRIDES),
    Field("autoPadding", f.FLAGS),
    Field("lowerPad", f.SIZES, default=(0,)),
    Field("upperPad", f.SIZES, default=(0,)),
)
_CONVOLUTION = (
    *_SLIDING,
    Field("dilation", f.STEPS, default=(1,)),
    Field("sharing", f.FLAGS, default=(True,)),
    Field("transpose", f.BOOL, default=False),
    Field("outputShape", f.SHAPE, default=(0,)),
    Field("kernelShape", f.SHAPE, default=(0,)),
    Field("groups", f.POSITIVE, default=1),
    Field("sequential", f.BOOL, default=False),
    Field("maxTempMemSizeInSamples", f.COUNT, default=0),
)

FIELDS: dict[str, tuple[Field, ...]] = {
    "TransposeAxes": (
        Field("axisVec", f.PERMUTATION, "perm", ABSENT),
        Field("axis1", f.AXIS, default=ABSENT),
        Field("axis2", f.AXIS, default=ABSENT),
    ),
    "Where": (
        Field("newDynamicAxes", f.DYNAMIC_AXES, "new_axes", None),
        Field("newSequenceAxisLengthScalingFactor", f.INTEGER, "factor", None),
        Field("newSequenceAxisLengthAdditiveFactor", f.INT, "addend", None),
    ),
    "Slice": (
        Field("axisVec", f.make_list_codec(f.AXIS), "axes", single="axis"),
        Field("beginIndexVec", f.make_list_codec(f.INT), "begins", single="beginIndex"),
        Field("endIndexVec", f.make_list_codec(f.INT), "ends", single="endIndex"),
        Field("sliceStridesVec", f.make_list_codec(f.INT), "strides", (1,), single="sliceStrides"),
    ),
    # "perSequence" is our own. CNTK ignores it, and draws a mask for each step.
    "Dropout": (Field("dropoutRate", f.DOUBLE), *_RANDOM, Field("perSequence", f.BOOL, default=ABSENT)),
    "Reshape": (
        Field("newShape", f.SHAPE),
        Field("beginAxis", f.BOUNDARY, "end_axis", None),
        Field("endAxis", f.BOUNDARY, "begin_axis", 0),
    ),
    "Pooling": (
        _POOLING_TYPE,
        Field("poolingWindowShape", f.SHAPE),
        *_SLIDING,
        Field("ceilOutDim", f.BOOL, default=False),
        Field("includePad", f.BOOL, default=False),
    ),
    "Times": (Field("outputRank", f.POSITIVE), Field("inferInputRankToMap", f.INT, default=-1)),
    "TransposeTimes": (Field("outputRank", f.make_choice_codec(1), default=1),),
    "Convolution": _CONVOLUTION,
    "PastValue": _DELAY,
    "FutureValue": _DELAY,
    "ReduceElements": (
        Field("reductionOpName", REDUCTION_NAME),
        Field("axisVec", f.make_list_codec(f.ANY_AXIS), "axes", single="axis"),
        Field("reductionKeepDimensions", f.BOOL, "keepdims", True),
    ),
    "BatchNormalization": (
        Field("spatial", f.BOOL),
        Field("epsilon", f.DOUBLE),
        Field("normalizationTimeConstant", f.DOUBLE),
        Field("blendTimeConstant", f.DOUBLE),
        Field("useCuDNNEngine", f.BOOL, "use_cudnn_engine", False),
        Field("disableRegularization", f.BOOL, default=False),
        # Our own, which CNTK ignores: the scale and the bias are constants, but the layer is not frozen.
        Field("constantScale", f.BOOL, default=ABSENT),
    ),
    "Splice": (Field("axis", f.ANY_AXIS),),
    "RandomSample": _SAMPLING,
    "RandomSampleInclusionFrequency": _SAMPLING,
    "ROIPooling": (_POOLING_TYPE, Field("roiOutputShape", f.STEPS), Field("spatialScale", f.DOUBLE)),
    "OptimizedRNNStack": (
        Field("hiddenSize", f.POSITIVE),
        Field("numLayers", f.POSITIVE),
        Field("bidirectional", f.BOOL),
        Field("recurrentOp", f.make_choice_codec("lstm", "gru", "rnnTanh", "rnnReLU")),
    ),
    "Unpooling": (_POOLING_TYPE, Field("unpoolingWindowShape", f.STEPS), *_SLIDING),
    "EditDistanceError": (
        Field("SubstitutionPenalty", f.FLOAT),
        Field("DeletionPenalty", f.FLOAT),
        Field("InsertionPenalty", f.FLOAT),
        Field("SquashInputs", f.BOOL),
        Field("TokensToIgnore", f.make_list_codec(f.INTEGER)),
    ),
    "ForwardBackward": (Field("BlankTokenId", f.COUNT), Field("DelayConstraint", f.INT)),
    "OneHotOp": (
        Field("numClass", f.POSITIVE, "num_classes"),
        Field("oneHotOutputSparse", f.BOOL, "sparse_output"),
        Field("onehotAxis", f.ADDED_AXIS, "axis"),
    ),
    "ToSequenceOp": (
        Field("sequenceAxis", f.TEXT, default="toSequence_"),
        Field("newDynamicAxes", f.DYNAMIC_AXES, "new_axes", None),
    ),
    "UnpackSequenceOp": (
        Field("sequenceUnpackPaddingValue", f.DOUBLE, "padding_value"),
        Field("sequenceUnpackSuppressMaskOutput", f.BOOL, "no_mask_output"),
    ),
    "RandomDistribution": (
        Field("randomDistributionType", f.make_choice_codec("uniform", "normal", "bernoulli", "gumbel")),
        Field("randomDistributionArgs", f.make_list_codec(f.DOUBLE)),
        Field("newShape", f.SHAPE, default=ABSENT),
        Field("newDataType", f.DTYPE, default=ABSENT),
        *_RANDOM,
    ),
    "Pad": (
        Field("paddingHead", f.make_list_codec(f.COUNT, -1)),
        Field("paddingFoot", f.make_list_codec(f.COUNT, -1)),
        Field("paddingMode", f.make_choice_codec(0, 1, 2)),
        Field("paddingConstantValue", f.DOUBLE),
    ),
    "Crop": (Field("offset", f.make_list_codec(f.COUNT), default=None),),
    "TopK": (Field("axis", f.AXIS, default=-1), Field("numItems", f.POSITIVE)),
    "Squeeze": (Field("axisVec", f.make_list_codec(f.GIVEN_AXIS), "axes", None),),
    "ConstantOp": (Field("fillValue", f.DOUBLE),),
    "Cast": (Field("newDataType", f.DTYPE),),
    "EyeLikeOp": (Field("OutputSparse", f.BOOL, "sparse_output"),),
    "CustomProxyOp": (Field("customOp", f.TEXT), Field("outputShape", f.SHAPE), Field("newDataType", f.DTYPE)),
    "ConvolutionSequenceShape": _CONVOLUTION,
    "CTCLoss": (Field("blank", f.INT), Field("zeroInfinity", f.BOOL)),
    "PackedBinaryConvolution": _CONVOLUTION,
    **ONNX_OP_FIELDS,
}
