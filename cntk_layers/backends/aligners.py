"""Substitutes a back end's own forward-backward algorithm in the CTC losses."""

from __future__ import annotations

import dataclasses

from cntk_layers.compiler.ir.graph import FlatGraph, Instruction
from cntk_layers.ops.structured.alignments import Aligner
from cntk_layers.ops.structured.ctc import FORWARD_BACKWARD
from cntk_layers.ops.structured.ctc_ids import CTC_LOSS


def find_alignment_instructions(graph: FlatGraph) -> list[Instruction]:
    return [instruction for instruction in graph.producer.values() if instruction.op in (CTC_LOSS, FORWARD_BACKWARD)]


def replace_aligner(instruction: Instruction, aligner: Aligner) -> Instruction:
    return dataclasses.replace(instruction, attributes=instruction.attributes | {"align": aligner})
