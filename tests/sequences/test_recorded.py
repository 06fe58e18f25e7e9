"""Names, shapes, parameter order, values and gradients, against those recorded from CNTK 2.7."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import cntk as C
from tests.sequences import cases

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())
QUICK = ("dense", "cells")


@pytest.mark.parametrize(
    "group", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in cases.GROUPS]
)
def test_matches_the_original(group):
    inputs = cases.Inputs()
    graphs = {f"{group}/{name}": cases.build(case, inputs) for name, case in cases.GROUPS[group].items()}
    for name, graph in graphs.items():
        assert cases.describe(graph) == RECORDED[name]["graph"], name

    total = sum(map(cases.objective, graphs.values()))
    everything = C.combine(total, *graphs.values())
    state, values = everything.forward(inputs.feeds, everything.outputs, {total.output})
    gradients = everything.backward(state, {total.output: 1}, set(total.parameters))

    for name, graph in graphs.items():
        for output, expected in zip(graph.outputs, RECORDED[name]["values"], strict=True):
            assert_allclose(cases.flat(values[output]), expected, rtol=1e-4, atol=1e-5, err_msg=name)
        for parameter, expected in zip(graph.parameters, RECORDED[name]["gradients"], strict=True):
            assert_allclose(cases.flat(gradients[parameter]), expected, rtol=1e-3, atol=2e-5, err_msg=name)
