import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mil_lower.graph.errors import InvalidError
from tests.converters.single_node import agree, model_of, quick
from tests.support import converted, f32, noise

SIZES = {"a": 2, "b": 3, "c": 4, "d": 1, "E": 2}


def numpy_einsum(equation):
    return lambda model, feeds: {"y0": np.asarray(np.einsum(equation, *feeds.values()))}


@settings(quick, max_examples=2 * quick.max_examples)
@given(st.data(), st.lists(st.text(list(SIZES), max_size=4), min_size=1, max_size=3), st.booleans(), st.booleans())
def test_einsum(data, terms, explicit, flexible):
    leads = [data.draw(st.sampled_from([(), (), (1,), (3,)])) for _ in terms]
    equation = ",".join("..." * bool(lead) + term for lead, term in zip(leads, terms, strict=True))
    if explicit:
        labels = data.draw(st.permutations(sorted(set("".join(terms)))))
        equation += "->" + "".join(labels[: data.draw(st.integers(0, 4))]) + "..."

    def shapes(sizes):
        return {f"x{i}": [*leads[i], *map(sizes.get, term)] for i, term in enumerate(terms)}

    feeds = [
        {name: abs(noise(*shape, seed=len(shape))) for name, shape in shapes(SIZES | {"b": b}).items()}
        for b in [3, 1, 4][: 3 if flexible else 1]
    ]
    if feeds[0] and np.einsum(equation, *feeds[0].values()).ndim <= 5:
        model = model_of("Einsum", feeds[0], flexible=shapes(SIZES | {"b": "b"}), equation=equation or " ")
        agree(model, *feeds, reference=numpy_einsum(equation))


def test_attention_scores_are_one_product():
    feeds = {"q": noise(2, 3, 4, 5), "k": noise(2, 3, 6, 5)}
    assert agree(model_of("Einsum", feeds, equation="bhid,bhjd->bhij"), feeds).ops == 1


@pytest.mark.parametrize("equation", ["ij,jk", "ijk", "ij->ii", "ij->k", "i.j", "...ijk"])
def test_an_equation_that_does_not_fit(equation):
    with pytest.raises(InvalidError, match=r"does not suit|is not an equation"):
        converted(model_of("Einsum", {"x": noise(2, 2)}, equation=equation))


@pytest.mark.parametrize(
    "x", [noise(1, 1), noise(3, 3, 3), noise(2, 2, 9, 9), f32([0, 2], [3, 0]), f32([0, 1], [0, 2])]
)
def test_det(x):
    agree(model_of("Det", {"x": x}), {"x": x})
