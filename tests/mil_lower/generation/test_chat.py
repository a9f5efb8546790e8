import datetime
import itertools
import os
import pty
import subprocess
import sys
from dataclasses import replace

import pytest

import mil_lower
from mil_lower.generation.chat import Conversation
from mil_lower.generation.text import Tokenizer
from mil_lower.runtime.model import Model, interpreter_for
from mil_lower.workflow.template import ChatTemplate
from tests.converters.checkpoint import tiny
from tests.mil_lower.generation.vocabularies import (
    ASSISTANT,
    END,
    SYSTEM,
    USER,
    continuation,
    generate,
    generated,
    words,
    write_tokenizer,
)


@pytest.fixture
def calls(monkeypatch):
    """The function, position and state of each prediction."""
    made, predict = [], Model.predict

    def noting(self, inputs, state=None, *, function=None):
        made.append((function, int(inputs["position"][0]), state))
        return predict(self, inputs, state, function=function)

    monkeypatch.setattr(Model, "predict", noting)
    return made


def test_one_message_with_a_system_prompt(package):
    found = generated(package, "--system", "w1 w2", "--prompt", "w3", "--max-tokens", 3)
    assert found["prompt_ids"] == [SYSTEM, 1, 2, END, USER, 3, END, ASSISTANT]
    assert found["ids"] == continuation(found["prompt_ids"], 3, END)
    assert found["text"] == " ".join(f"w{token}" for token in found["ids"] if token < SYSTEM)


def test_a_conversation_keeps_its_cache(package, calls):
    lines = "\ufeffw3\r\n\r\nw5 w6\r\n"
    first, second = generated(package, "--chat", "--max-tokens", 3, input=lines)["turns"]
    assert first["prompt_ids"] == [USER, 3, END, ASSISTANT]
    assert second["prompt_ids"] == [*first["prompt_ids"], *first["ids"], END, USER, 5, 6, END, ASSISTANT]
    assert second["ids"] == continuation(second["prompt_ids"], 3, END)
    assert [at for function, at, _ in calls if function == "fill"] == [0, 6]
    assert generate(package, "--chat", "--max-tokens", 3, input=lines).stdout.split("\n")[:2] == [
        first["text"],
        second["text"],
    ]


@pytest.mark.parametrize(("recurrent", "start"), [(False, 2), (True, 0)])
def test_a_rewritten_past_is_computed_again(package, calls, monkeypatch, recurrent, start):
    monkeypatch.setattr("mil_lower.workflow.stages.PADDING", 0)  # The package itself is not recurrent.
    session = interpreter_for(mil_lower.load(package, runtime="simulator"))
    session.workflow = replace(session.workflow, stages=[replace(session.stage, recurrent=recurrent)])
    grown = [4, 9, 7, *itertools.islice(session.tokens([4, 9, 7]), 2), 8, 8]
    for prompt in (grown, [4, 9, 1, 2, 3]):
        assert list(itertools.islice(session.tokens(prompt), 2)) == continuation(prompt, 2)
    assert [at for function, at, _ in calls if function == "fill"] == [0, 4, start]


def test_the_oldest_turns_make_room(package):
    lines = [" ".join([f"w{number}"] * 20) for number in (1, 2, 3)]
    arguments = [package, "--system", "w9", "--max-tokens", 2]
    last = generated(*arguments, input="\n".join(lines))["turns"][2]
    assert last["prompt_ids"][:6] == [SYSTEM, 9, END, USER, 2, 2]
    assert last["ids"] == continuation(last["prompt_ids"], 2, END)
    assert "Forgot the oldest turn," in generate(*arguments, input="\n".join(lines)).stderr


def test_on_a_terminal_a_refused_message_loses_nothing(package):
    ours, theirs = pty.openpty()
    os.write(ours, f"w3\n{'w1 ' * 80}\nw5\n\x04".encode())
    arguments = ["generate", str(package), "--chat", "--max-tokens", "2", "--runtime", "simulator"]
    with open(theirs) as terminal, open(ours):
        done = subprocess.run(
            [sys.executable, "-m", "mil_lower", *arguments], stdin=terminal, capture_output=True, text=True, timeout=120
        )
    first, second = generated(package, "--chat", "--max-tokens", 2, input="w3\nw5")["turns"]
    assert (done.returncode, done.stdout) == (0, f"> {first['text']}\n> \n> {second['text']}\n> \n")
    assert "the package's context is 70" in done.stderr


def test_an_answer_ends_where_the_template_closes_one(package, tmp_path):
    (first,) = continuation([4, 9], 1)
    tokenizer = words()
    tokenizer.add_special_tokens([f"▁w{first}"])
    template = "{{ messages[-1].content }}{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"
    write_tokenizer(tmp_path, chat_template=template, eos_token=f"▁w{first}")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    found = generated(package, "--chat", "--prompt", "w4 w9", "--tokenizer", tmp_path)
    assert (found["ids"], found["stopped"]) == ([first], "end_token")


def test_a_plain_word_after_an_answer_is_no_end_token():
    files = {"tokenizer.json": words().to_str().encode(), "chat_template.jinja": b"{{ messages[-1].content }} w1</s>"}
    assert Conversation(Tokenizer(files)).end_tokens == []


@pytest.mark.parametrize(
    ("source", "want"),
    [
        ("{% for m in messages %}\n  {% generation %}{{ m.content }}{% endgeneration %}{% break %}{% endfor %}", "é<"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "é<"}'),
        ("{% set n = namespace(a=1) %}{% set n.a = n.a + 1 %}{{ n.a }}{{ dict(b=2).b }}", "22"),
        ("{{ bos_token }}{{ boi_token }}{{ pad_token }}{{ tools is none }}", "<s><i>True"),
        ("{{ strftime_now('%Y')[:2] }}", str(datetime.date.today().year)[:2]),
    ],
)
def test_what_a_template_may_use(source, want):
    config = {"bos_token": "<s>", "pad_token": None, "extra_special_tokens": {"boi_token": "<i>"}}
    assert ChatTemplate(source, config).render([{"role": "user", "content": "é<"}] * 2) == want


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('System role not supported') }}", "System role not supported"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ namespace(_a=1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for %}", "template fails"),
        ("{{ 1 + messages }}", "unsupported operand"),
    ],
)
def test_a_template_that_fails(source, message):
    with pytest.raises(mil_lower.InvalidError, match=message):
        ChatTemplate(source, {}).render([])


def test_chat_needs_a_template_and_text(package, tmp_path):
    write_tokenizer(tmp_path, chat_template=None)
    assert "no chat template" in generate(package, "--chat", "--tokenizer", tmp_path).stderr
    assert "not --ids" in generate(package, "--chat", "--ids", tiny.IDS[0]).stderr
    assert "not UTF-8" in generate(package, "--chat", input=b"caf\xe9\n").stderr
