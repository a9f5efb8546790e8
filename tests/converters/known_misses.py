"""The node tests that mil-lower does not pass."""

_TFIDF = (
    "only_bigrams_skip0",
    "batch_onlybigrams_skip0",
    "onlybigrams_levelempty",
    "onlybigrams_skip5",
    "batch_onlybigrams_skip5",
    "uniandbigrams_skip5",
    "batch_uniandbigrams_skip5",
)

# Each with a pattern for the reason that the refusal gives.
REFUSED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "disagree on the divisor",
    **{f"test_tfidfvectorizer_tf_{name}": "TfIdfVectorizer" for name in _TFIDF},
}

# Its float64 input is within 2e-16 of -1, so it is -1 by the time that Core ML sees it, and the result is -inf.
BEYOND_FP32 = {"test_log1p_near_negative_one_float64"}
