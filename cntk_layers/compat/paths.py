"""Which of our names each of CNTK's modules holds."""

#: The path that programs import -> the module that implements it.
ALIASES = {
    "callbacks": "workflow.callbacks",
    "cntk_py": "compat.cntk_py",
    "distributed": "train.distributed",
    "internal": "compat.internal",
    "internal.sanitize": "compat.internal",
    "internal.swig_helper": "compat.internal",
    "internal.utils": "compat.internal",
    "io": "readers",
    "io.transforms": "readers.transforms",
    "random": "ops.random",
    "sequence": "ops.sequence",
    "train.training_session": "train.session",
    "trainer": "train.trainer",
}

_VARIABLES = "Constant Parameter Record Variable"
_FUNCTIONS = "BlockFunction CloneMethod Function"
_OPTIONS = "default_override_or get_default_override is_default_override"
_LEAF_OPS = "as_block as_composite combine constant input input_variable output_variable parameter placeholder"
_USER_OPS = "native_user_function register_native_user_function"
_CELLS = "GRU LSTM RNNStep RNNUnit"
_TYPES = "ParameterTensor Sequence SequenceOver Signature SparseTensor Tensor tensor"

#: The path that programs import -> {a module of ours: the names to take from it, or * for its `__all__`}.
#: A module that exists gains the names. Entries may draw on earlier ones.
EXPORTS = {
    "axis": {"graph": "Axis"},
    "cntk_py": {
        "train": "CheckpointConfig CrossValidationConfig Evaluator TestConfig Trainer TrainingSession",
        "train.distributed": "DistributedLearner",
        "readers": "MinibatchSource StreamConfiguration",
        "learners": "default_unit_gain_value momentum_as_time_constant_schedule set_default_unit_gain_value",
        "logging": "get_trace_level set_trace_level",
        "debugging": "disable_profiler enable_profiler start_profiler stop_profiler",
        "graph": "as_block as_composite combine",
        # Only ops without axes or shapes as arguments, since CNTK's C++ layer takes those in reverse order.
        "ops": "abs acos alias asin asinh assign atan atanh binary_cross_entropy ceil clip cos cosh cosine_distance "
        "element_and element_divide element_max element_min element_not element_or element_select element_times "
        "element_xor elu equal exp floor greater greater_equal hardmax less less_equal log log_add_exp minus negate "
        "not_equal ones_like plus pow reciprocal reconcile_dynamic_axes round sigmoid sin sinh softplus sqrt square "
        "squared_error stop_gradient tan tanh to_batch to_sequence_like unpack_batch zeros_like",
        "ops.sequence": "broadcast_as first is_first is_last last where",
    },
    "core": {"values": "*", "ops": "user_function"},
    "default_options": {"graph": f"{_OPTIONS} default_options default_options_for get_global_option set_global_option"},
    "device": {"graph": "DeviceDescriptor DeviceKind cpu", "runtime.devices": "*"},
    "eval": {"train": "Evaluator"},
    "eval.evaluator": {"train": "Evaluator"},
    "initializer": {
        "graph": "DefaultParamInitScale SentinelValueForAutoSelectRandomSeed SentinelValueForInferParamInitRank "
        "bilinear glorot_normal glorot_uniform he_normal he_uniform initializer_with_rank normal truncated_normal "
        "uniform xavier"
    },
    "losses": {
        "ops": "binary_cross_entropy cosine_distance cosine_distance_with_negative_samples cross_entropy_with_softmax "
        "fmeasure hierarchical_softmax_layer lambda_rank nce_loss squared_error weighted_binary_cross_entropy "
        "binary_cross_entropy_with_logits ctc_loss focal_loss_with_logits kl_divergence_with_softmax"
    },
    "metrics": {"ops": "classification_error edit_distance_error ndcg_at_1", "workflow.metrics": "*"},
    "contrib.netopt.quantization": {"contrib.netopt.custom_convolution_ops": "*"},
    "misc": {"contrib.conversion": "*"},
    "misc.converter": {"contrib.conversion": "convert"},
    "misc.optimized_rnnstack_converter": {"contrib.conversion": "convert convert_optimized_rnnstack"},
    "tensor": {"graph.operand": "TensorOpsMixin"},
    "tests": {},
    "tests.test_utils": {"compat.notebooks": "set_device_from_pytest_env"},
    "variables": {"graph": _VARIABLES, "tensor": "TensorOpsMixin"},
    "ops": {"graph": f"{_FUNCTIONS} {_LEAF_OPS} {_OPTIONS} Axis SentinelValueForAutoSelectRandomSeed", "formats": "*"},
    "ops.functions": {"graph": f"{_FUNCTIONS} Record Variable", "formats": "*", "ops": f"UserFunction {_USER_OPS}"},
    "logging.graph": {
        "logging": "depth_first_search find_all_with_name find_by_name find_by_uid get_node_outputs plot",
    },
    "logging.progress_print": {
        "logging": "ProgressPrinter TensorBoardProgressWriter TrainingSummaryProgressCallback log_number_of_parameters"
    },
    "utils": {"compat.internal": "get_data_type", "logging.progress_print": "*", "graph": "Record"},
    "debugging.debug": {
        "debugging": "debug_model set_checked_mode set_computation_network_trace_level set_node_timing",
        "debugging.stepping": "DEBUG_USAGE",
    },
    "debugging.profiler": {"debugging": "disable_profiler enable_profiler start_profiler stop_profiler"},
    "layers.typing": {"graph.typing": _TYPES, "graph": "Axis Record Variable"},
    "layers.blocks": {
        "layers": f"{_CELLS} ForwardDeclaration Stabilizer identity",
        "graph": f"{_OPTIONS} BlockFunction Constant Function InferredDimension Parameter combine glorot_uniform "
        "placeholder",
        "ops": "alias sigmoid slice softplus tanh times",
        "compat.internal": "_as_tuple",
    },
    "layers.higher_order_layers": {
        "layers": "For ResNetBlock Sequential SequentialClique identity",
        "layers.blocks": "_inject_name",
    },
    "layers.layers": {
        "layers": "Activation Dense Dropout Embedding Label",
        "layers.vision": "*",
        "layers.blocks": "* _INFERRED _as_tuple _initializer_for",
        "graph": "Record SentinelValueForAutoSelectRandomSeed",
        "ops": "batch_normalization convolution convolution_transpose dropout pooling reduce_mean reshape sequence "
        "splice sqrt unpooling",
        "compat.cntk_py": "NDShape PoolingType_Average PoolingType_Max",
    },
    "layers.sequence": {
        "layers": "Delay Fold PastValueWindow Recurrence RecurrenceFrom UnfoldFrom",
        "layers.recurrences": "_sanitize_function _santize_step_function",
        "layers.blocks": "* _get_initial_state_or_default _inject_name",
        "graph": "Record",
        "ops": "reconcile_dynamic_axes sequence splice",
    },
    "layers.models": {},
    "layers.models.attention": {
        "layers": "AttentionModel Dense Label PastValueWindow Stabilizer",
        "layers.blocks": "_inject_name",
        "graph": "Function default_options default_override_or get_default_override glorot_uniform",
    },
    # As in CNTK, `from cntk.layers import *` also brings what the layers are built from.
    "layers": {
        "layers.layers": "*",
        "layers.sequence": "*",
        "layers.typing": "*",
        "graph": "default_options",
        "compat.internal": "sanitize_shape",
    },
}

_SANITIZERS = "get_data_type sanitize_axis sanitize_input typemap"
_OP_SANITIZERS = (
    f"{_SANITIZERS} sanitize_axis_list sanitize_dtype_cntk sanitize_dynamic_axes sanitize_shape "
    "PoolingType_Average PoolingType_Max cntk_py numbers np functions"
)
_TRAINING = "cntk_py sanitize_function sanitize_var_map typemap use_default_device"
_ATTENTION = "AttentionModel Dense Function Label PastValueWindow Stabilizer default_options default_override_or"

#: The path that programs import -> names that CNTK's module imports for its own use. Programs use these too.
INCIDENTAL_EXPORTS = {
    "": f"{_OP_SANITIZERS} {_TRAINING} C Enum _cntk_py ctypes data_type_to_dtype enum evaluator map_if_possible os "
    "platform sanitize_batch sys unique warnings",
    "axis": "cntk_py typemap",
    "contrib": "np",
    "contrib.crosstalk": "np os",
    "contrib.crosstalk.crosstalk_cntk": "C",
    "contrib.netopt": "C sys",
    "contrib.netopt.custom_convolution_ops": "C UserFunction np",
    "contrib.netopt.factorization": "BlockFunction Parameter UntestedBranchError _INFERRED _as_tuple _initializer_for "
    "cntk default_override_or get_default_override identity is_default_override times",
    "contrib.netopt.quantization": "C UserFunction np",
    "core": "DeviceKind cntk_py cpu data_type_to_dtype np numbers sanitize_batch typemap use_default_device warnings",
    "debugging": "CloneMethod DEBUG_USAGE UserFunction cntk_py debug defaultdict map_if_possible output_variable "
    "profiler sys user_function",
    "debugging.debug": "CloneMethod UserFunction cntk_py defaultdict map_if_possible output_variable sys user_function",
    "debugging.profiler": "cntk_py",
    "device": "Enum cntk_py typemap unique",
    "eval": f"{_TRAINING} MinibatchData evaluator",
    "eval.evaluator": f"{_TRAINING} MinibatchData",
    "initializer": "cntk_py",
    "internal": "C cntk cntk_py collections numbers",
    "io": "Record TraceLevel Value cntk cntk_py get_trace_level is_string np sanitize_dtype_cntk typemap "
    "use_default_device uuid warnings",
    "io.transforms": "cntk_py sanitize_2d_number sanitize_range",
    "layers": "C UntestedBranchError attention blocks get_python_function_arguments higher_order_layers layers "
    "map_function_arguments models np typing warn",
    "layers.blocks": "UntestedBranchError np",
    "layers.layers": "C UntestedBranchError _pad_to_shape np",
    "layers.models": f"{_ATTENTION} C attention get_default_override glorot_uniform warn",
    "layers.models.attention": "C warn",
    "layers.sequence": "UntestedBranchError np",
    "layers.typing": "_as_tuple get_python_function_arguments map_function_arguments np sanitize_shape",
    "learners": "Enum NDArrayView asarray cntk_py map_if_possible np typemap unique utils warnings",
    "logging": "Enum Variable cntk_py core cpu graph os progress_print sys time unique",
    "logging.graph": "Variable os sys",
    "logging.progress_print": "cntk_py core cpu sys time",
    "losses": f"{_SANITIZERS} Axis C CloneMethod Constant Function Parameter Variable auto_select np parameter "
    "sanitize_dynamic_axes sanitize_shape softmax times",
    "metrics": _SANITIZERS,
    "misc": "C converter np optimized_rnnstack_converter",
    "misc.converter": "C",
    "misc.optimized_rnnstack_converter": "C np",
    "ops": f"{_OP_SANITIZERS} INFINITELY_REPEAT use_default_device",
    "ops.functions": "DeviceDescriptor Enum Value _as_tuple _value_as_sequence_or_array cntk cntk_py collections cpu "
    "get_python_function_arguments is_byte_buffer map_function_arguments map_if_possible sanitize_batch "
    "sanitize_dtype_cntk sanitize_var_map sanitize_variables_or_functions sys typemap unique warnings",
    "random": "default_override_or np sanitize_input typemap",
    "sequence": "Axis default_override_or get_data_type np sanitize_input typemap",
    "tensor": "warnings",
    "train": f"{_TRAINING} Enum MinibatchData ctypes distributed enum platform sys trainer unique",
    "train.distributed": "cntk_py ctypes platform trainer typemap",
    "train.trainer": f"{_TRAINING} MinibatchData _value_as_sequence_or_array",
    "train.training_session": f"{_TRAINING} Enum _as_tuple enum sys unique",
    "variables": "DeviceDescriptor NDArrayView cntk_py default_override_or get_default_override np "
    "sanitize_dtype_cntk sanitize_dynamic_axes sanitize_precision sanitize_shape sanitize_value typemap "
    "use_default_device",
}

#: The modules in which the names of `INCIDENTAL_EXPORTS` are looked up, in order. The empty path is the package.
INCIDENTAL_SOURCES = ("", *"compat.imports internal cntk_py ops layers layers.layers eval debugging.debug".split())
