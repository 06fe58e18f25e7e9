"""How CNTK's format stores the attributes of the ops in `ops/onnx/`."""

from __future__ import annotations

from cntk_layers.formats import fields as f
from cntk_layers.formats.fields import Field
from cntk_layers.ops.onnx.elementwise import ELEMENT_TYPE_NAMES, FUNCTIONS
from cntk_layers.ops.onnx.tensors import SCATTER_REDUCTIONS

_ELEMENT_TYPE = f.make_choice_codec(*ELEMENT_TYPE_NAMES)
_ELEMENTWISE = (
    Field("function", f.make_choice_codec(*FUNCTIONS)),
    Field("operandTypes", f.make_list_codec(_ELEMENT_TYPE)),
    Field("resultType", _ELEMENT_TYPE),
)
_SIZE = (
    Field("expression", f.TEXT),
    Field("symbols", f.make_list_codec(f.TEXT)),
    Field("sourceAxes", f.make_list_codec(f.INT)),
    Field("newDataType", f.DTYPE),
)
_AXIS = Field("axis", f.COUNT)

ONNX_OP_FIELDS: dict[str, tuple[Field, ...]] = {
    "OnnxElementwise": _ELEMENTWISE,
    "OnnxRequireExact": (),
    "OnnxEinsum": (Field("equation", f.TEXT),),
    "OnnxAccumulate": (Field("isProduct", f.BOOL), _AXIS, Field("reverse", f.BOOL)),
    "OnnxReshape": (Field("newShape", f.SHAPE),),
    "OnnxGatherElements": (_AXIS,),
    "OnnxScatterElements": (_AXIS, Field("reduction", f.make_choice_codec(*SCATTER_REDUCTIONS))),
    "OnnxSize": _SIZE,
    "OnnxRange": _SIZE,
    "OnnxSequenceRange": _SIZE,
    "OnnxItemIndex": (),
    "OnnxRequireOwnItem": (),
    "OnnxPadSequence": (Field("paddingValue", f.DOUBLE),),
    "OnnxUnpadSequence": (),
    "OnnxToBatchLike": (),
}
