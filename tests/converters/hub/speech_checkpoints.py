"""Small random checkpoints that hear and speak. transformers' own initial weights would leave them almost constant."""

import string
import warnings

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mil_lower.samples.recordings import speech
from tests.converters.hub.tiny import LABELS, library, write

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
PIECES = ["<unk>", ".", *"abcde", *(f"▁{letter}" for letter in "fghij")]
BLANK = len(PIECES)


def made(class_name, **settings):
    library("torch").manual_seed(0)
    kind = getattr(library(), class_name)
    model = kind(kind.config_class(**settings)).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(0, 1 if "embed" in name and weight.ndim == 2 else weight[0].numel() ** -0.5)
        elif "bias" in name:
            weight.normal_(0, 0.1)
    return model


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def subwords(class_name="ParakeetTokenizer", last="<blank>"):
    raw = Tokenizer(models.BPE({piece: number for number, piece in enumerate(PIECES)}, []))
    raw.pre_tokenizer, raw.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    raw.add_special_tokens(["<unk>", last])
    return getattr(library(), class_name)(tokenizer_object=raw, pad_token=last)


def conformer(folder, class_name, **encoder):
    """Parakeet or Nemotron. Its last layer is centred on speech, so that its tokens follow the audio."""
    is_ctc, encoder = class_name.endswith("CTC"), SIZES | {"subsampling_conv_channels": 4} | encoder
    own = {} if is_ctc else {"decoder_hidden_size": 16, "blank_token_id": BLANK, "max_symbols_per_step": 3}
    model = made(class_name, encoder_config=encoder, vocab_size=BLANK + 1, pad_token_id=BLANK, **own)
    extractor = getattr(library(), f"{class_name.split('For')[0]}FeatureExtractor")()
    last = model.ctc_head if is_ctc else model.encoder_projector
    frames = last(model.encoder(**extractor(speech(40000), sampling_rate=16000, return_tensors="pt"))[0])[0]
    last.bias -= frames.mean(0)
    for weight in last.parameters():
        weight *= 2 / frames.std(0).mean()
    if not is_ctc:
        model.joint.head.bias[BLANK] += 1
        model.joint.head.bias[BLANK + 1 : BLANK + 2] -= 2.5  # With a duration of 0 it could get stuck.
        durations = list(range(BLANK + 1, len(model.joint.head.bias)))
        model.generation_config.update(decoder_start_token_id=BLANK, suppress_tokens=durations or None, max_length=999)
    return saved(folder, model, extractor, subwords())


def classifier(folder, class_name):
    transformers, labels = library(), {"id2label": LABELS}
    if class_name.startswith("AST"):
        model = made(class_name, **SIZES, **labels, max_length=64)
        with warnings.catch_warnings(action="ignore"):  # Of its empty bands.
            extractor = transformers.ASTFeatureExtractor(max_length=64)
    elif class_name.startswith("Whisper"):
        sizes = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
        model = made(class_name, **sizes, **labels, max_source_positions=50)
        extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    else:
        model, extractor = made(class_name, **SIZES, **labels), transformers.SeamlessM4TFeatureExtractor()
    return saved(folder, model, extractor)


def vits(folder, **settings):
    """With a tokenizer as MMS has, whose first letter doubles as the blank."""
    letters = ["k", " ", *string.ascii_lowercase.replace("k", "")]
    write(folder / "vocab.json", {letter: number for number, letter in enumerate(letters)})
    sizes = {"ffn_dim": 16, "flow_size": 8, "upsample_initial_channel": 16, "num_hidden_layers": 1}
    sizes |= {"upsample_rates": [4, 2], "upsample_kernel_sizes": [8, 4], "resblock_kernel_sizes": [3]}
    sizes |= {"resblock_dilation_sizes": [[1, 3]], "prior_encoder_num_flows": 1, "prior_encoder_num_wavenet_layers": 2}
    sizes |= {"duration_predictor_num_flows": 2, "depth_separable_num_layers": 1, "spectrogram_bins": 4}
    model = made("VitsModel", **SIZES | sizes | settings, vocab_size=len(letters))
    model.text_encoder.project.weight *= 0.3
    model.duration_predictor.flows[0].log_scale.zero_()
    return saved(folder, model, library().VitsTokenizer(folder / "vocab.json", pad_token="k", phonemize=False))


def moonshine(folder, class_name="MoonshineForConditionalGeneration"):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": BLANK + 1, "max_position_embeddings": 64}
    sizes |= {"decoder_start_token_id": 0, "bos_token_id": 0, "eos_token_id": BLANK, "pad_token_id": BLANK}
    if "Streaming" in class_name:
        sizes |= SIZES | {"head_dim": 8, "num_key_value_heads": 2}
        sizes["encoder_config"] = SIZES | {"num_key_value_heads": 2, "sliding_windows": [[6, 2], [6, 0]]}
    else:
        sizes |= {
            f"{part}_num_{name}": 2 for part in ("encoder", "decoder") for name in ("hidden_layers", "attention_heads")
        }
    model = made(class_name, **sizes, tie_word_embeddings=False)
    model.generation_config.update(max_length=12)
    extractor = library().Wav2Vec2FeatureExtractor(do_normalize=False, return_attention_mask=True)
    return saved(folder, model, extractor, subwords("PreTrainedTokenizerFast", "</s>"))
