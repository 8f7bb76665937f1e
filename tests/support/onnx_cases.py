"""The cases that the `onnx` package ships for its operators, with other people's answers."""

import importlib
import warnings
from typing import NamedTuple

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")


class OnnxCase(NamedTuple):
    name: str
    inputs: list
    places: list
    """Of the inputs, among all that the operator may have."""
    attributes: dict
    outputs: list

    def __str__(self):
        return self.name


def onnx_cases(operator, module=None):
    """Importing an operator's module makes its cases. `collect_testcases` would spend seconds on all the rest."""
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"onnx.backend.test.case.node.{module or operator.lower()}")
    found = []
    for case in importlib.import_module("onnx.backend.test.case.node")._NodeTestCases:
        if [node.op_type for node in case.model.graph.node] == [operator]:
            (node,) = case.model.graph.node
            attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
            places = [place for place, name in enumerate(node.input) if name]
            found += [OnnxCase(case.name, inputs, places, attributes, outputs) for inputs, outputs in case.data_sets]
    assert found
    return found
