"""Generation settings at random, and a text with stop strings in it."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END, VOCABULARY = 6, 120
STOP_TEXT = "a stop, stops€ ab<end>b aab"
STOP_STRINGS = ["a s", "sto", "op,", "s€", "b<end>", "ab"]


def letters():
    """Bytes, a few longer tokens and a special one."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "st", "op", "stop", "ab"]
    merges = [("s", "t"), ("o", "p"), ("st", "op"), ("a", "b")]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


def random_settings(rng):
    """The first tokens are favoured, so that phrases repeat and the end token comes up."""

    def ids(count):
        return rng.integers(1, END, size=count).tolist()

    favoured = [[[token], 5.0] for token in range(END + 1)]
    rules = {
        "suppress_tokens": [0, VOCABULARY + 5],
        "begin_suppress_tokens": ids(2),
        "bad_words_ids": [ids(1), ids(2), ids(3), [END]],
        "forced_bos_token_id": 8,
        "forced_eos_token_id": END,
        "min_length": 8,
        "min_new_tokens": int(rng.integers(5)),
        "max_new_tokens": 7,
        "no_repeat_ngram_size": int(rng.integers(1, 4)),
        "encoder_no_repeat_ngram_size": int(rng.integers(1, 4)),
        "repetition_penalty": rng.uniform(0.7, 2),
        "encoder_repetition_penalty": rng.uniform(0.7, 2),
        "exponential_decay_length_penalty": [2, 1.2],
    }
    sampling = {
        "temperature": rng.uniform(0.5, 3),
        "top_h": rng.uniform(0.3, 0.99),
        "top_k": int(rng.integers(20)),
        "top_p": rng.uniform(0.5, 1),
        "min_p": rng.uniform(0, 0.2),
        "typical_p": rng.uniform(0.2, 1),
        "epsilon_cutoff": rng.uniform(0, 0.2),
        "eta_cutoff": rng.uniform(0, 0.3),
    }
    samples = bool(rng.integers(2))
    chosen = {name: value for name, value in (rules | sampling if samples else rules).items() if rng.random() < 0.4}
    biases = [*favoured, [ids(1), -1.0], [ids(2), 2.0], [ids(2), -float("inf")]]
    return chosen | {"do_sample": samples, "max_length": 14, "sequence_bias": biases}
