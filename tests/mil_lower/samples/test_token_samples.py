import numpy as np
import pytest

from mil_lower import InvalidError
from mil_lower.converters.source import Source
from mil_lower.graph import Graph
from mil_lower.samples.token_probes import TokenProber
from mil_lower.samples.token_samples import given_run
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.stages import Call, Generate, Reader
from mil_lower.workflow.text import Text


def taking(**shapes):
    graph = Graph()
    for name, shape in shapes.items():
        graph.input(name, "int32", shape)
    return graph


STAGE = Generate([Reader("prefill", 32, reach=40), Reader("decode", 1, reach=40)], 40, 30, [2], start=[2])
GRAPHS = {"encode": taking(input_ids=(1, 6), attention_mask=(1, 6))}
GRAPHS |= {function.name: taking(input_ids=(1, function.tokens), position=(1,)) for function in STAGE.functions}
MODEL = Source(GRAPHS, None, workflow=Workflow([Call("encode"), STAGE], {"input_ids": Text(50, 1, "attention_mask")}))


def test_generated_answers_have_no_padding_and_keep_to_their_vocabulary():
    runs = [probe.steps for probe in TokenProber(MODEL, STAGE, {}).probes()]
    answers = np.concatenate([step.inputs["input_ids"][0] for steps in runs for step in steps[1:]])
    assert 1 not in answers and answers.max() < 30 <= max(steps[0].inputs["input_ids"].max() for steps in runs)


def test_a_sample_that_is_padded_in_front():
    (encode, *_), _ = given_run({"input_ids": [[1, 7, 49]], "attention_mask": [[0, 1, 1]]}, "", MODEL, STAGE, {})
    assert [row.tolist() for (row,) in encode.inputs.values()] == [[7, 49, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"audio": [0.5]}, "has input_ids, and may have"),
        ({"input_ids": [[3], [4]]}, "one row of integers"),
        ({"input_ids": [3] * 7}, "the package's encoder takes 6"),
        ({"input_ids": [3], "attention_mask": [1, 1]}, "2 entries"),
        ({"input_ids": [3], "decoder_input_ids": [30]}, "30 is outside the vocabulary"),
    ],
)
def test_bad_samples(sample, message):
    with pytest.raises(InvalidError, match=message):
        given_run(sample, "", MODEL, STAGE, {})
