"""The text tasks against transformers, on small random checkpoints."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import mil_lower
from mil_lower.cli.group import cli
from tests.converters.hub import tiny

pytestmark = pytest.mark.torch

WORDS = [*tiny.WORDS, "##a", "##b", "##c", ".", "'"]
TEXT = "Abc d caab é 日 e. b ba fc"
LONG = " ".join("abcdefg"[n * n % 7] + "abc"[n % 3] * (n % 2) for n in range(60))


def bert(folder, class_name, limit=40, **settings):
    tokenizer = tiny.library().BertTokenizer({word: n for n, word in enumerate(WORDS)}, model_max_length=limit)
    return tiny.save(folder, class_name, tokenizer, vocab_size=len(WORDS), max_position_embeddings=limit, **settings)


def ours(folder, **options):
    return mil_lower.pipeline(tiny.converted(folder, **options)[0].package, runtime="simulator")


def theirs(task, folder):
    return tiny.library().pipeline(task, str(folder), device="cpu")


def same(got, want):
    if isinstance(want, dict | list):
        assert type(got) is type(want) and len(got) == len(want)
        for key in want if isinstance(want, dict) else range(len(want)):
            same(got[key], want[key])
    elif isinstance(want, float | np.floating):
        assert type(got) is float and got == pytest.approx(want, rel=1e-3, abs=2e-5)
    else:
        assert got == want


def run(folder, *arguments):
    result = CliRunner().invoke(cli, ["run", str(folder / "m.mlpackage"), "--runtime", "simulator", *arguments])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["answer"] if "--json" in arguments else result.stdout


def test_classes_pairs_and_zero_shot(tmp_path):
    labels = {0: "contradiction", 1: "entailment", 2: "neutral"}
    settings = {"id2label": labels, "label2id": {label: n for n, label in labels.items()}}
    bert(tmp_path, "BertForSequenceClassification", problem_type="multi_label_classification", **settings)
    got, want = ours(tmp_path, task="zero-shot-classification"), theirs("text-classification", tmp_path)
    pair = {"text": "a b", "text_pair": TEXT}
    for given in (TEXT, "", pair, [TEXT, "a"], [pair]):
        for options in ({}, {"top_k": 2}, {"top_k": None, "function_to_apply": "none"}, {"max_length": 6}):
            same(got(given, **options), want(given, **options))
    long = {"text": LONG[:30], "text_pair": LONG}
    same(got(long), want(long, truncation=True))
    same(got([("a b", TEXT)]), want([pair]))
    same(run(tmp_path, "--text", "a b", "--text", TEXT, "--json"), want(pair))

    want = theirs("zero-shot-classification", tmp_path)
    for given in (LONG, [TEXT, "b"]):
        for options in ({}, {"multi_label": True, "hypothesis_template": "c {}"}):
            same(got(given, ["a", "b c", "d"], **options), want(given, ["a", "b c", "d"], **options))
    same(got(TEXT, candidate_labels="a, b"), want(TEXT, candidate_labels="a, b"))
    assert want(TEXT, ["a"])["scores"][0] == pytest.approx(
        float(run(tmp_path, "--text", TEXT, "--label", "a").split()[-2]), abs=1e-4
    )
    for given, options, message in [
        (3, {}, "reads a text, not int"),
        ("\ud800", {}, "not UTF-8"),
        ({"question": "a"}, {}, "'text' and 'text_pair'"),
        ("a", {"stride": 1}, "no option 'stride'"),
        ("a", {"candidate_labels": []}, "is empty"),
        ("a", {"candidate_labels": "a", "hypothesis_template": "{x}"}, "where the label goes"),
    ]:
        with pytest.raises(mil_lower.InvalidError, match=message):
            got(given, **options)


def test_a_reranker_with_a_short_fixed_batch_and_token_types(tmp_path, caplog):
    bert(tmp_path, "BertForSequenceClassification", num_labels=1)
    got, want = ours(tmp_path, shapes={"token_type_ids": "4x12"}), theirs("text-classification", tmp_path)
    same(got(pair := {"text": "a b", "text_pair": "c"}), want(pair))
    assert "is cut" not in caplog.text
    same(got(pair := {"text": "a b", "text_pair": LONG}), want(pair, truncation=True, max_length=12))
    assert "cut to the package's 12" in caplog.text


def test_entities(tmp_path):
    bert(tmp_path, "BertForTokenClassification", id2label=dict(enumerate(["O", "B-X", "I-X", "I-Y-Z", "W"])))
    got, want = ours(tmp_path), theirs("token-classification", tmp_path)
    for strategy in ("none", "simple", "first", "average", "max"):
        calls = [([TEXT, ""], {}), (LONG, {"ignore_labels": []}), (TEXT.split(), {"is_split_into_words": True})]
        for given, options in calls + ([(LONG, {"stride": 5})] if strategy != "none" else []):
            options["aggregation_strategy"] = strategy
            same(got(given, **options), want(given, **options))
    assert want(TEXT)[0]["entity"] in run(tmp_path, "--text", TEXT)


def test_masks_with_the_tokenizer_that_transformers_builds(tmp_path):
    bert(tmp_path, "BertForMaskedLM")
    tiny.edit(tmp_path / "tokenizer_config.json", do_lower_case=False, clean_up_tokenization_spaces=True)
    got, want = ours(tmp_path), theirs("fill-mask", tmp_path)
    for given in ("A a ' b [MASK] .", ["[MASK] b [MASK]"], ["a [MASK]", "[MASK]"]):
        for options in ({}, {"top_k": 2}, {"targets": ["ab", "c", "##a"]}):
            same(got(given, **options), want(given, **options))
    same(got("b " * 50 + "[MASK] c"), want("b " * 36 + "[MASK] c"))
    with pytest.raises(mil_lower.InvalidError, match=r"has no \[MASK\]"):
        got("a")


def test_answers_are_the_likeliest_spans(tmp_path):
    got = ours(bert(tmp_path, "BertForQuestionAnswering"))
    tokenizer = tiny.library().AutoTokenizer.from_pretrained(tmp_path)
    model = tiny.library().AutoModelForQuestionAnswering.from_pretrained(tmp_path).requires_grad_(False)
    context, spans, nulls = "".join(f"{letter} {letter}a {letter}b " for letter in "abcdefghijklm"), [], []
    for part in (context[:56], context[56:]):  # Seven letters are the 35 tokens that fit beside the question.
        feeds = tokenizer("a b", part, return_offsets_mapping=True, return_tensors="pt")
        offsets = feeds.pop("offset_mapping")[0, 4:-1].tolist()
        starts, ends = (logits[0, [0, *range(4, 4 + len(offsets))]].softmax(0) for logits in model(**feeds).values())
        nulls.append(float(starts[0] * ends[0]))
        pairs = [(a, b) for a in range(len(offsets)) for b in range(a, min(a + 3, len(offsets)))]
        spans += [(float(starts[a + 1] * ends[b + 1]), part[offsets[a][0] : offsets[b][1]]) for a, b in pairs]
    options = {"doc_stride": 0, "max_answer_len": 3, "align_to_words": False}
    best = got(question="a b", context=context, **options)
    same([best["score"], best["answer"]], list(max(spans)))
    assert context[best["start"] : best["end"]] == best["answer"]
    found = got({"question": "a b", "context": context}, top_k=999, handle_impossible_answer=True, **options)
    same([one["score"] for one in found if not one["answer"]], [min(nulls)])
    assert all(set(one["answer"].split()) <= set(context.split()) for one in got("a b", context, top_k=9))
    assert len(got(question=["a", LONG], context=context)) == 2
    (tmp_path / "context.txt").write_text(context)
    same(run(tmp_path, "--text", "a b", "--inputs", str(tmp_path / "context.txt"), "--json"), got("a b", context))
    with pytest.raises(mil_lower.InvalidError, match="context is empty"):
        got(question="a", context=" ")


def test_embeddings_with_prompts_from_text_samples_for_an_old_target(tmp_path, caplog):
    tiny.add_modules(bert(tmp_path, "BertModel"), Pooling={"pooling_mode": "mean"})
    tiny.edit(tmp_path / "tokenizer_config.json", do_lower_case=False, padding_side="left", pad_token=None)
    tiny.write(tmp_path / "sentence_bert_config.json", {"max_seq_length": 36, "do_lower_case": True})
    prompts = {"prompts": {"query": "q ", "passage": "p "}, "default_prompt_name": "passage"}
    tiny.write(tmp_path / "config_sentence_transformers.json", prompts)
    (samples := tmp_path / "samples").mkdir()
    (samples / "long.txt").write_text(LONG)
    summary, _ = tiny.converted(tmp_path, target="iOS17", inputs=samples)
    assert "from 32 to 36 tokens" in str(summary)
    assert mil_lower.verify(tmp_path, summary.package, inputs=samples / "long.txt").passed
    got, features = mil_lower.pipeline(summary.package, runtime="simulator"), theirs("feature-extraction", tmp_path)

    def want(text):
        return np.mean(features(text, truncation=True, tokenize_kwargs={"max_length": 36})[0], 0).tolist()

    same(got(["A b", LONG]).tolist(), [want("p a b"), want(f"p {LONG}")])
    same(got("a", prompt_name="query").tolist(), want("q a"))
    same(got("a", prompt="").tolist(), want("a"))
    assert "is cut" not in caplog.text and "8 numbers" in run(tmp_path, "--text", "a")
    with pytest.raises(mil_lower.InvalidError, match="no prompt 'title'"):
        got("a", prompt_name="title")


def test_an_embedder_of_messages_keeps_the_end_of_its_template(tmp_path):
    tiny.add_modules(bert(tmp_path, "BertModel", limit=8), Pooling={"pooling_mode": "lasttoken"})
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] }} {{ m.content }} {% endfor %}z"
    )
    text = {"method": "forward", "method_output_name": "last_hidden_state"}
    tiny.write(tmp_path / "sentence_bert_config.json", {"modality_config": {"text": text, "message": text}})
    want = theirs("feature-extraction", tmp_path)("s p u a b c d z", tokenize_kwargs={"add_special_tokens": False})
    same(ours(tmp_path)("a b c d e f", prompt="p").tolist(), want[0][-1])


def test_features_of_a_model_that_feels_padding(tmp_path):
    bert(tmp_path, "ConvBertModel", embedding_size=8)
    same(ours(tmp_path)([TEXT, "a"]), theirs("feature-extraction", tmp_path)([TEXT, "a"]))


def test_the_commands_take_a_checkpoints_samples(tmp_path):
    folder, package = bert(tmp_path / "bert", "BertModel"), str(tmp_path / "m.mlpackage")
    (tmp_path / "one.txt").write_text(TEXT)
    np.savez(tmp_path / "in.npz", **tiny.tokens(folder, "a b"))
    convert = ["convert", str(folder), "-o", package, "--dim", "sequence=16", "--precision", "fp32"]
    for command, sample in ((convert, "one.txt"), (["verify", str(folder), package], "in.npz")):
        result = CliRunner().invoke(cli, [*command, "--inputs", str(tmp_path / sample)])
        assert result.exit_code == 0, result.output


def test_a_model_that_takes_only_a_fixed_length(tmp_path):
    got = ours(bert(tmp_path, "FNetModel"))
    same(got(LONG), theirs("feature-extraction", tmp_path)(LONG, truncation=True))
    with pytest.raises(mil_lower.InvalidError, match="has 3 tokens, and padding it to the package's 40"):
        got("a")
    padded = theirs("feature-extraction", tmp_path)("a", tokenize_kwargs={"padding": "max_length"})
    same(got("a", padding="max_length")[0], padded[0][:3])
    assert mil_lower.verify(tmp_path, tmp_path / "m.mlpackage").passed
