"""`g.draw`: what the boxes and arrows of the SVG say."""

import re
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from opweave import dsl
from opweave.dsl import ops

SVG = "{http://www.w3.org/2000/svg}"


def parts(drawing, kind):
    """The name and the texts of each node, edge or cluster."""
    groups = ElementTree.fromstring(drawing.svg).iterfind(f".//{SVG}g[@class='{kind}']")
    return [
        (group.findtext(f"{SVG}title"), [text.text.strip() for text in group.iter(f"{SVG}text")])
        for group in groups
    ]


def titles(drawing):
    return [texts[0] for _, texts in parts(drawing, "node")]


def test_ops_are_grouped_by_kernel_with_their_shapes(tmp_path):
    w = np.random.default_rng(0).standard_normal((5, 3), np.float32)

    @dsl.graph(inputs=["f32[n, 5]"], weights={"w": w})
    def model(x):
        hidden = ops.relu(x @ w)
        return hidden.T @ hidden

    drawing, (product, gram) = model.draw(), model.compile().kernels
    boxes = {name: texts for name, texts in parts(drawing, "node")}
    _, line, *rows = next(texts for texts in boxes.values() if texts[0] == product)
    assert line.endswith(": hidden = ops.relu(x @ w)")
    assert rows == ["contract", "f32[n, 3]", "relu", "f32[n, 3]"]
    arrows = {
        (*(boxes[end][0] for end in ends.split("->")), *label)
        for ends, label in parts(drawing, "edge")
    }
    assert arrows == {
        ("x", product, "f32[n, 5]"),
        ("w", product, "f32[5, 3]"),
        (product, gram, "f32[n, 3]"),
        (gram, "result 0", "f32[3, 3]"),
    }
    drawing.save(tmp_path / "model.svg")
    assert (tmp_path / "model.svg").read_text("utf-8") == drawing._repr_svg_() == drawing.svg


def test_kernels_in_loops_and_branches_have_the_executables_names():
    def loss(x):
        def step(i, x):
            return i + 1, *ops.cond(i % 2 == 0, None, lambda: ops.sin(x), lambda: x @ x)

        x = ops.while_loop([0, x], lambda i, x: i < 5, step)[1]
        return ops.reshape(ops.sum(ops.attention(x, x, x), None), [])

    gradient, x = dsl.grad(loss), np.ones((9, 9), np.float32)
    drawing = gradient.draw(x)
    kernels = [title for title in titles(drawing) if re.search(r"_\d+$", title)]
    assert sorted(kernels) == sorted(gradient.compile(x).kernels)
    frames = {texts[0] for _, texts in parts(drawing, "cluster")}
    assert frames == {"while_loop: predicate", "while_loop: body", "cond: then", "cond: otherwise"}


def test_names_stay_text():
    name = '</b><script>&amp;"\\N é\x01'
    declared = dsl.TensorType("f32", [2])
    graph = dsl.graph(lambda: ops.constant_external(name, declared))
    assert titles(graph.draw()) == [name.replace("\x01", "\\x01"), "result 0"]


def test_without_pygraphviz_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.raises(ImportError, match=r"opweave\[draw\]"):
        dsl.graph(lambda x: x).draw(1.0)
