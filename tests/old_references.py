"""Tests that the last ONNX and ONNX Runtime for Python 3.10 (both 1.23) cannot judge.

Those releases lack an op or a mode that the test uses, or give results that later releases changed.
"""

import re

_IDS = (
    r"test_node\[test_(maxunpool_export_with_output_shape|resize_downsample_scales_\w+_align_corners)\]",
    r"test_the_known_misses_are_real_tests",
    r"test_norms_\w+\[.*(Lp|RMS)Normalization|test_local_response_norm",
    r"test_deform_conv|test_causal_conv_of_any_length|test_resizing.py::test_resize$",
    r"test_matmul_n_bits\[fp\d+-2-|test_transforms\[17-STFT<onesided=0>",
    r"test_fused.py::test_matches_\w+\[(skip-|groups-(padded|window|both))",
)
NEEDS_NEWER_REFERENCES = re.compile("|".join(_IDS))
