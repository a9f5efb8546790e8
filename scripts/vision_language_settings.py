"""What small_vision_language.py cannot work out for a type. Processors are set as the published ones, but smaller.

By default, a tower has 4 by 4 patches and everything is 64 wide. `config` has the settings of a part under its name.
"""

from __future__ import annotations

from typing import Any

_CANVASES = [[56, 112], [112, 56], [112, 112], [168, 56], [56, 168]]
_GRID_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_INDICATORS = [f"<IMG_{name}>" for name in ("START", "GRID", "COL", "ROW", "END")]
_SAM = {"image_size": 128, "window_size": 3, "output_channels": 16}
_FASTVIT = {"inference_mode": True, "layers": [1] * 5, "embed_dims": [32] * 5}
_PERCEPTION = {"embed_dim": 64, "depth": 2, "num_heads": 4, "img_size": [56, 56], "ref_feat_shape": [4, 4]}


def _square(side: int) -> dict[str, int]:
    return {"height": side, "width": side}


def _tower(**settings: Any) -> dict[str, Any]:
    return {"config": {"vision_config": settings}}


SETTINGS: list[tuple[str, dict[str, Any]]] = [
    # The classes, where transformers names none or the published checkpoints have another.
    ("glm_ocr glmga", {"processor_class": "Glm46VProcessor"}),
    ("cosmos3_omni", {"processor_class": "Qwen3VLProcessor"}),
    ("fast_vlm", {"processor_class": "LlavaProcessor"}),
    ("qwen2_5_omni_thinker", {"processor_class": "Qwen2_5OmniProcessor"}),
    ("qwen3_omni_moe_thinker", {"processor_class": "Qwen3OmniMoeProcessor"}),
    ("llava vipllava fast_vlm", {"pictures_class": "CLIPImageProcessor"}),
    ("glm4v_moe", {"pictures_class": "Glm4vImageProcessor"}),
    ("glm_ocr", {"pictures_class": "Glm46VImageProcessor"}),
    ("aya_vision internvl qianfan_ocr", {"pictures_class": "GotOcr2ImageProcessor"}),
    ("diffusion_gemma", {"pictures_class": "Gemma4ImageProcessor"}),
    ("llava_next_video granite4_vision", {"pictures_class": "LlavaNextImageProcessor"}),
    ("vision-encoder-decoder", {"processor_class": "TrOCRProcessor", "pictures_class": "ViTImageProcessor"}),
    # What a chat template writes for a picture, by the processor's names. With none, it has no template.
    ("gemma3 shieldgemma2", {"marker": "boi_token"}),
    ("hunyuan_vl hy_v4_vl", {"marker": "image_start_token image_token image_end_token"}),
    ("blip-2 instructblip paligemma got_ocr2 florence2 fuyu", {"marker": ""}),
    ("blip-2 instructblip", {"config": {"num_query_tokens": 8}, "processor": {"num_query_tokens": 8}}),
    ("qwen2_5_omni_thinker qwen3_omni_moe_thinker", {"marker": "vision_bos_token image_token vision_eos_token"}),
    ("qianfan_ocr", {"marker": "image_placeholder_token"}),
    # The tokens.
    ("aya_vision", {"ids": {"image_token_id": "<|IMG_PATCH|>"}}),
    ("ovis2", {"words": ["<IMG_ATOM>", *_INDICATORS]}),
    ("llama4", {"ids": {"image_token_id": "<|patch|>"}}),
    ("ovis2", {"ids": {"image_token_id": "<IMG_ATOM>", "visual_indicator_token_ids": _INDICATORS}}),
    ("molmo2 molmo3", {"ids": {"image_token_id": "<im_patch>"}}),
    ("qwen2_5_omni_thinker qwen3_omni_moe_thinker", {"ids": {"vision_start_token_id": "<vision_bos_token>"}}),
    ("blip-2 instructblip paligemma cohere_compass", {"roles": []}),
    ("hunyuan_vl hy_v4_vl", {"roles": ["image_token", "video_token", "image_start_token", "image_end_token"]}),
    ("minimax_m3_vl", {"words": [f"]<]{word}[>[" for word in ("image", "video", "start of image", "end of image")]}),
    ("fuyu", {"words": ["|SPEAKER|", "|NEWLINE|"], "pictures": {"size": {"height": 120, "width": 180}}}),
    # The tokens of a tile, if they are not its 16 patches.
    ("idefics3 smolvlm granite_docling internvl qianfan_ocr gemma3 gemma3n shieldgemma2", {"tokens": 4}),
    ("gemma3 shieldgemma2", {"config": {"mm_tokens_per_image": 4}}),
    ("idefics2", {"tokens": 8, "config": {"perceiver_config": {"resampler_n_latents": 8}}}),
    ("idefics2", {"pictures": {"size": {"shortest_edge": 64, "longest_edge": 128}}}),
    ("granite_docling", _tower(scale_factor=2)),
    ("aya_vision", {"processor": {"downsample_factor": 2}}),
    ("cohere2_vision", {"pictures": {"patch_size": 2}}),
    ("paligemma", {"pictures": {"image_seq_length": 16}}),
    ("vipllava", {"config": {"vision_feature_layer": [-2, -1]}}),
    ("vipllava", {"processor": {"vision_feature_select_strategy": "default"}}),
    ("aria", {"config": {"projector_patch_to_query_dict": {196: 8}}, "processor": {"size_conversion": {980: 8}}}),
    ("aria", _tower(image_size=980, patch_size=70)),
    ("t5gemma2", {"side": 64, "tokens": 4, "marker": "boi_token", "config": {"encoder": {"mm_tokens_per_image": 4}}}),
    ("florence2", _tower(depths=[1] * 4, embed_dim=[32] * 4) | {"side": 128}),
    ("florence2", {"pictures": {"image_seq_length": 17}}),
    ("udop", {"pictures": {"apply_ocr": False}}),
    (
        "got_ocr2",
        _tower(**_SAM | {"image_size": 256, "patch_size": 4, "window_size": 14, "hidden_size": 16}),
    ),  # Its 256 tokens are fixed.
    ("deepseek_ocr2 unlimited_ocr", _tower(sam_config=_SAM | {"downsample_channels": [32, 64]})),
    ("deepseek_ocr2 unlimited_ocr", {"config": {"text_config": {"mlp_layer_types": ["dense", "sparse"]}}}),
    ("deepseek_ocr2", _tower(sam_config={"image_size": 1024, "hidden_size": 16, "global_attn_indexes": []})),
    (
        "unlimited_ocr",
        {"side": 128, "pictures": {"tile_size": 64, "maximum_pad_value": 64}, "processor": {"patch_size": 16}},
    ),
    ("deepseek_ocr2", {"processor": {"patch_size": 16}}),
    ("deepseek_vl_hybrid", {"config": {"high_res_vision_config": _SAM}, "pictures": {"high_res_size": _square(128)}}),
    ("janus", {"config": {"vq_config": {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 16}}}),
    ("janus", _tower(num_image_tokens=16)),
    # Tiles on a canvas.
    ("llava_next llava_next_video llava_onevision", {"config": {"image_grid_pinpoints": _CANVASES}}),
    ("llava_next llava_next_video llava_onevision", {"pictures": {"image_grid_pinpoints": _CANVASES}}),
    ("granite4_vision", {"pictures": {"image_grid_pinpoints": _CANVASES}, "processor": {"downsample_rate": "1/2"}}),
    ("granite4_vision", {"config": {"image_grid_pinpoints": _CANVASES, "downsample_rate": "1/2"}}),
    ("granite4_vision", {"config": {"deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1] * 4}}),
    ("granite4_vision", _tower(patch_size=14, image_size=56)),
    ("llama4", _tower(intermediate_size=256, vision_output_dim=64, projector_input_dim=64, projector_output_dim=64)),
    ("mllama", _tower(intermediate_layers_indices=[0], num_global_layers=1, vision_output_dim=128)),
    ("mllama", {"config": {"text_config": {"cross_attention_layers": [1]}}}),
    ("molmo2 molmo3", {"config": {"adapter_config": {"vision_feature_layer": [1, 0]}}}),
    ("molmo2 molmo3", {"pictures": {"overlap_margins": [1, 1], "max_crops": 4}}),
    (
        "minicpmv4_6 minicpmv4_7 minicpm_ocr",
        {"config": {"insert_layer_id": 0, "vision_config": {"insert_layer_id": 0}}},
    ),
    (
        "minicpmv4_6 minicpmv4_7 minicpm_ocr",
        {"pictures": {"scale_resolution": 128, "patch_size": 16, "max_slice_nums": 4}},
    ),
    ("step3p7", {"pictures": {"patch_size": 56}}),
    # Pictures at their own size.
    ("mistral3 lighton_ocr mistral_large4", {"pictures": {"size": {"longest_edge": 168}, "patch_size": 14}}),
    ("mistral3 lighton_ocr mistral_large4", _tower(image_size=168, patch_size=14)),
    ("gemma4 gemma4_unified diffusion_gemma", {"pictures": {"max_soft_tokens": 70, "patch_size": 4}}),
    ("gemma4 gemma4_unified diffusion_gemma", _tower(patch_size=4)),
    ("gemma4 diffusion_gemma", _tower(position_embedding_size=256)),
    ("gemma4_unified", _tower(mm_embed_dim=64, output_proj_dims=64)),
    ("lfm2_vl", {"pictures": {"tile_size": 192, "min_image_tokens": 4, "max_image_tokens": 36, "max_tiles": 4}}),
    ("lfm2_vl", {"pictures": {"max_pixels_tolerance": 14.0}}),  # It splits the same pictures as the published one.
    ("kimi_k25", {"pictures": {"size": {"max_height": 12, "max_width": 12}, "max_patches": 144}}),
    ("llava_onevision1_5", {"pictures": {"temporal_patch_size": 1}}),
    ("muse_glimmer muse_spark", {"config": {"out_hidden_size": 256}, "pictures": {"max_image_tokens": 36}}),
    ("muse_glimmer muse_spark", _tower(pos_emb_height=4, pos_emb_width=4)),
    ("muse_spark", {"config": {"audio_config": {"num_hidden_layers": 4, "hidden_sizes": [16] * 4, "depths": [1] * 4}}}),
    ("nemotron_h_omni", _tower(video_temporal_patch_size=2, max_img_size=256)),
    ("nemotron_h_omni", {"pictures": {"min_num_patches": 16, "max_num_patches": 144}}),
    ("diffusion_gemma", {"config": {"text_config": {"top_k_experts": 2}}}),
    ("inkling2 inkling2_loop inkling_mm_model", {"pictures": {"size": _square(40)}}),
    ("cohere_compass", {"config": {"text_config": {"rope_parameters": {"full_attention": _GRID_ROPE}}}}),
    ("ernie4_5_vl_moe", {"config": {"text_config": {"moe_intermediate_size": [32, 16]}}}),
    ("ernie4_5_vl_moe", {"config": {"text_config": {"rope_parameters": _GRID_ROPE | {"mrope_section": [3, 3, 2]}}}}),
    ("hy_v4_vl", {"config": {"text_config": {"rope_parameters": _GRID_ROPE | {"mrope_section": [2, 1, 1]}}}}),
    ("glm5_next", {"config": {"text_config": {"qk_rope_head_dim": 0}}, "pictures": {"max_image_tokens": 36}}),
    # Towers of timm's. Gemma 3n's has no small form.
    ("fast_vlm", _tower(model_args=_FASTVIT) | {"side": 128, "processor": {"patch_size": 64}}),
    ("gemma3n", _tower(architecture="test_resnet", hidden_size=96, vocab_offset=384, vocab_size=8) | {"side": 64}),
    (
        "gemma3n",
        {"config": {"vision_soft_tokens_per_image": 4, "audio_config": {"vocab_offset": 392, "vocab_size": 8}}},
    ),
    ("gemma3n", {"config": {"audio_config": {"conf_num_hidden_layers": 1}}}),
    ("perception_lm", _tower(architecture="vit_pe_core_large_patch14_336", model_args=_PERCEPTION)),
    ("perception_lm", {"pictures": {"tile_size": 56, "max_num_tiles": 4}, "side": 56}),
    ("perception_lm", {"config": {"projector_pooling_ratio": 2}, "processor": {"patch_size": 14}}),
]
