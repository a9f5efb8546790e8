"""Adapters that peft itself saved, against the results of the model that it saved them from."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mil_lower
from mil_lower.converters.checkpoint.adapters.changes import Branch
from mil_lower.converters.reading import read_source
from mil_lower.converters.reference import GraphReference, Step
from mil_lower.converters.source import Request
from mil_lower.graph.binding import Bindings
from mil_lower.package.reading import read_package
from tests.converters.hub import tiny
from tests.converters.hub.seq2seq.checkpoints import text_model
from tests.converters.hub.tiny import library
from tests.support import snr_db

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

DECODER = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 48, "num_key_value_heads": 2, "pad_token_id": 0}
IDS = [3, 39, 7, 12, 5, 1, 22, 7]
SOME, TABLES = ["q_proj", "k_proj", "down_proj"], ["embed_tokens", "lm_head"]
LLAMAS = {  # The settings of the adapter, and any of `tune`.
    "patterns": {
        "target_modules": "all-linear",
        "use_rslora": True,
        "rank_pattern": {"0.self_attn.q_proj": 2, "[uv].*_proj": 6},
        "alpha_pattern": {"q_proj": 3},
    },
    "DoRA": {"target_modules": [*SOME, *TABLES], "use_dora": True},
    "biases": {"target_modules": SOME, "bias": "all", "lora_bias": True},
    "the embedding": {"target_modules": ["embed_tokens"]},
    "the head": {"target_modules": ["lm_head"]},
    "both, kept tied": {"target_modules": TABLES, "ensure_weight_tying": True},
    "a copied embedding": {"target_modules": SOME, "modules_to_save": ["embed_tokens", "norm"]},
    "a copied head": {"target_modules": SOME, "modules_to_save": ["lm_head"]},
    "tied copies": {"target_modules": SOME, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "more tokens": {"target_modules": SOME, "grown": 43},
    "more tokens, copied": {"target_modules": SOME, "modules_to_save": TABLES, "grown": 43},
    "more tokens, with a branch": {"target_modules": TABLES, "grown": 43},
    "trained tokens": {"target_modules": SOME, "trainable_token_indices": [7, 3]},
    "trained tokens, saved whole": {"target_modules": SOME, "trainable_token_indices": [41], "grown": 43},
    "only the new tokens": {
        "target_modules": SOME,
        "trainable_token_indices": {"embed_tokens": [41, 40, 3], "lm_head": [41, 40, 3]},
        "grown": 42,
        "saves_tables": False,
    },
    **{start: {"target_modules": SOME, "init_lora_weights": start} for start in ("orthogonal", "mica", "nora")},
}


def tune(base, class_name, folder, task=None, grown=None, saves_tables="auto", loading=None, **settings):
    """Saves an adapter whose every trainable number is random. Returns peft's model."""
    torch, peft = library("torch"), library("peft")
    torch.manual_seed(1)
    model = getattr(library(), class_name).from_pretrained(base, **loading or {})
    if grown:
        model.resize_token_embeddings(grown, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=4, lora_alpha=6, **settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=saves_tables)
    return model.requires_grad_(False)


def tensor(array):
    return library("torch").tensor(array)


def assert_generates_as(model, adapter, ids, shares_base, **options):
    """Both the graphs and the reference that `convert` would use."""
    source = read_source(adapter, Request(context=len(ids), shares_base=shares_base, **options))
    steps = [Step("", "prefill", {"input_ids": np.int32([ids]), "position": np.int32([0])})]
    want = model(input_ids=tensor([ids])).logits.numpy()
    assert source.open_reference().name == "transformers"
    for reference in (GraphReference(source.functions), source.open_reference()):
        (found,) = reference.run(steps)
        assert found["logits"].shape == want.shape and snr_db(found["logits"], want) > 80


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("kind", LLAMAS)
def test_what_people_save_for_a_llama(tmp_path, kind, tied):
    base = tiny.save(tmp_path / "base", "Qwen2ForCausalLM", tie_word_embeddings=tied, **DECODER)
    model = tune(base, "Qwen2ForCausalLM", tmp_path / "tuned", "CAUSAL_LM", **LLAMAS[kind])
    for shares_base in (False, True):
        assert_generates_as(model, tmp_path / "tuned", [*IDS, LLAMAS[kind].get("grown", 40) - 2], shares_base)


@pytest.mark.parametrize(
    ("class_name", "sizes", "settings", "shares_base"),
    [
        ("GPT2LMHeadModel", {}, {"target_modules": ["c_attn", "c_proj", "wte"], "use_dora": True}, False),
        ("GPT2LMHeadModel", {}, {"target_modules": ["c_attn", "wte"], "lora_dropout": 0.1, "grown": 43}, True),
        ("GemmaForCausalLM", {"head_dim": 16}, {"target_modules": ["v_proj", *TABLES]}, False),
    ],
)
def test_a_decoder_that_is_traced(tmp_path, class_name, sizes, settings, shares_base):
    base = tiny.save(tmp_path / "base", class_name, **DECODER | sizes | {"bos_token_id": 1, "eos_token_id": 2})
    model = tune(base, class_name, tmp_path / "tuned", "CAUSAL_LM", **settings)
    assert_generates_as(model, tmp_path / "tuned", IDS, shares_base)


def test_a_head_that_was_untied_for_training_stays_so(tmp_path):
    base = tiny.save(tmp_path / "base", "LlamaForCausalLM", tie_word_embeddings=False, **DECODER)
    model = tune(base, "LlamaForCausalLM", tmp_path / "tuned", "CAUSAL_LM", saves_tables=True, target_modules=SOME)
    tensors = load_file(base / "model.safetensors")
    save_file({name: array for name, array in tensors.items() if "lm_head" not in name}, base / "model.safetensors")
    tiny.edit(base / "config.json", tie_word_embeddings=True)
    assert_generates_as(model, tmp_path / "tuned", IDS, shares_base=False)


def test_the_reference_does_not_share_the_merge(tmp_path, monkeypatch):
    base = tiny.save(tmp_path / "base", "LlamaForCausalLM", **DECODER)
    tune(base, "LlamaForCausalLM", tmp_path / "tuned", "CAUSAL_LM", target_modules=SOME)
    package = mil_lower.convert(tmp_path / "tuned", tmp_path / "m.mlpackage", context=8).package
    assert mil_lower.verify(tmp_path / "tuned", package).passed
    monkeypatch.setattr(Branch, "merged", lambda self, weight: weight)
    with pytest.raises(mil_lower.Error):
        mil_lower.convert(tmp_path / "tuned", tmp_path / "wrong.mlpackage", context=8)


def test_classifiers_over_a_masked_language_model_share_it(tmp_path):
    base, models = tiny.bert(tmp_path / "base", "BertForPreTraining", hidden_size=64, intermediate_size=512), {}
    tiny.edit(base / "config.json", architectures=["BertForMaskedLM"])
    for name, count in (("mood", 3), ("topic", 5)):
        settings = {"target_modules": ["query", "dense"], "loading": {"num_labels": count}}
        models[name] = tune(base, "BertForSequenceClassification", tmp_path / name, "SEQ_CLS", **settings)
    folders = {name: tmp_path / name for name in models}
    options = {"dims": {"sequence": 16}, "precision": "fp32"}
    package = mil_lower.convert(folders, tmp_path / "m.mlpackage", **options).package
    alone = mil_lower.convert(folders["topic"], tmp_path / "one.mlpackage", **options).package
    for name, model in models.items():
        want = model(input_ids=tensor([[2, 5, 6, 3]])).logits.softmax(-1)[0].tolist()
        pipes = [mil_lower.pipeline(package, function=name), *[mil_lower.pipeline(alone)] * (name == "topic")]
        for pipe in pipes:
            scores = {each["label"]: each["score"] for each in pipe("a b", top_k=None)}
            assert scores == pytest.approx({f"LABEL_{index}": score for index, score in enumerate(want)}, abs=1e-4)
    both, one = ((read_package(path).weights_dir / "weight.bin").stat().st_size for path in (package, alone))
    parts = mil_lower.convert(folders, tmp_path / "parts.mlpackage", part_size="200kB", **options).package
    sizes = [file.stat().st_size for file in Path(parts).rglob("weight.bin")]
    assert len(sizes) > 1 and sum(sizes) < 1.05 * both
    assert both < 1.3 * one and mil_lower.verify(folders["topic"], alone).passed


@pytest.mark.parametrize("shares_base", [False, True])
def test_an_image_classifier_under_the_names_that_its_layers_once_had(tmp_path, shares_base):
    processor = library().ViTImageProcessor(size={"height": 8, "width": 8})
    base = tiny.save(tmp_path / "base", "ViTModel", processor, image_size=8, patch_size=4)
    settings = {"target_modules": ["q_proj", "projection"], "modules_to_save": ["classifier"], "use_dora": True}
    model = tune(base, "ViTForImageClassification", tmp_path / "tuned", loading={"num_labels": 3}, **settings)
    tensors = load_file(path := tmp_path / "tuned/adapter_model.safetensors")
    new, old = "vit.layers.0.attention.q_proj", "vit.encoder.layer.0.attention.attention.query"
    save_file({name.replace(new, old): array for name, array in tensors.items()}, path)
    assert any(old in name for name in load_file(path))
    (tmp_path / "tuned/config.json").write_text(json.dumps({"id2label": tiny.LABELS}))
    source = read_source(tmp_path / "tuned", Request(shares_base=shares_base))
    pixels = np.random.default_rng(0).normal(size=(1, 3, 8, 8)).astype(np.float32)
    got = source.functions["main"].evaluate({"pixel_values": pixels})["logits"]
    assert snr_db(got, model(pixel_values=tensor(pixels)).logits.numpy()) > 80
    assert source.presets.labels == list(tiny.LABELS.values())


def test_a_head_that_neither_holds_is_refused_and_one_that_is_not_wanted_is_dropped(tmp_path):
    base = tiny.bert(tmp_path / "base")
    model = tune(base, "BertForTokenClassification", tmp_path / "tuned", "TOKEN_CLS", target_modules=["value"])
    source = read_source(tmp_path / "tuned", Request(Bindings(dims={"sequence": 4}), task="feature-extraction"))
    inputs = {"input_ids": np.int64([[2, 5, 6, 3]]), "attention_mask": np.ones((1, 4), np.int64)}
    want = model.bert(tensor(inputs["input_ids"])).last_hidden_state.numpy()
    assert snr_db(source.functions["main"].evaluate(inputs)["last_hidden_state"], want) > 80
    tensors = load_file(path := tmp_path / "tuned/adapter_model.safetensors")
    save_file({name: array for name, array in tensors.items() if "classifier" not in name}, path)
    with pytest.raises(mil_lower.InvalidError, match=r"lacks the tensor 'classifier\.bias'"):
        read_source(tmp_path / "tuned", Request())


def test_encoder_decoders_share_their_base(tmp_path):
    base = text_model(tmp_path / "base", "T5ForConditionalGeneration")
    model = tune(base, "T5ForConditionalGeneration", tmp_path / "tuned", "SEQ_2_SEQ_LM", target_modules=["k", "wo"])
    models = {"base": base, "tuned": tmp_path / "tuned"}
    package = mil_lower.convert(models, tmp_path / "m.mlpackage", context=8, precision="fp32").package
    loaded, source = mil_lower.load(package, function="tuned"), [[5, 9, 4, 7, 3, 8, 6, 1]]
    loaded.predict({"input_ids": source, "attention_mask": [[1] * 8]}, function="encode")
    got = loaded.predict({"input_ids": [[0]], "position": [0]}, function="decode")["logits"]
    assert snr_db(got, model(input_ids=tensor(source), decoder_input_ids=tensor([[0]])).logits.numpy()) > 50
