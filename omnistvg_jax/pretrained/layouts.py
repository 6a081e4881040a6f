"""Maps the module names in published checkpoints to this package's parameter paths.

A rule is a regular expression for a PyTorch module's name, and that module's path here. The
first rule that matches applies.
"""

import dataclasses

Rules = list[tuple[str, str]]


@dataclasses.dataclass(frozen=True)
class Layout:
    rules: Rules
    fills: tuple[str, ...]  # Patterns of the parameters that the checkpoint must supply.


def _with_prefix(prefix: str, path: str, rules: Rules) -> Rules:
    return [(prefix + name, path + target) for name, target in rules]


_BLOCK = r"stage\g<stage>_\g<block>/"
_MLP = [(r"mlp\.fc1", "hidden"), (r"mlp\.fc2", "output")]
_TORCHVISION_RESNET = [
    (r"conv1", "stem"),
    (r"bn1", "stem/norm"),
    *_with_prefix(
        r"layer(?P<stage>\d)\.(?P<block>\d+)\.",
        _BLOCK,
        [
            (r"conv(?P<n>\d)", r"conv\g<n>"),
            (r"bn(?P<n>\d)", r"conv\g<n>/norm"),
            (r"downsample\.0", "shortcut"),
            (r"downsample\.1", "shortcut/norm"),
        ],
    ),
]
_CONV_NORM = [(r"convolution", ""), (r"normalization", "/norm")]
_TRANSFORMERS_RESNET = _with_prefix(r"embedder\.embedder\.", "stem", _CONV_NORM) + [
    rule
    for stage in range(4)
    for name, target in [
        ("shortcut", "shortcut"),
        *((rf"layer\.{n}", f"conv{n + 1}") for n in range(3)),
    ]
    for rule in _with_prefix(
        rf"encoder\.stages\.{stage}\.layers\.(?P<block>\d+)\.{name}\.",
        rf"stage{stage + 1}_\g<block>/{target}",
        _CONV_NORM,
    )
]
_ROBERTA = [
    (r"embeddings\.word_embeddings", "words"),
    (r"embeddings\.position_embeddings", "positions"),
    (r"embeddings\.token_type_embeddings", "types"),
    (r"embeddings\.LayerNorm", "norm"),
    *_with_prefix(
        r"encoder\.layer\.(?P<layer>\d+)\.",
        r"layer_\g<layer>/",
        [
            (r"attention\.self\.(?P<part>query|key|value)", r"self/attention/\g<part>"),
            (r"attention\.output\.dense", "self/attention/output"),
            (r"attention\.output\.LayerNorm", "self/norm"),
            (r"intermediate\.dense", "feedforward/hidden"),
            (r"output\.dense", "feedforward/output"),
            (r"output\.LayerNorm", "feedforward/norm"),
        ],
    ),
]
_VIDEO_SWIN = [
    (r"patch_embed\.proj", "patches"),
    (r"patch_embed\.norm", "patch_norm"),
    (r"layers\.(?P<stage>\d)\.downsample\.(?P<part>\w+)", r"merge\g<stage>/\g<part>"),
    *_with_prefix(
        r"layers\.(?P<stage>\d)\.blocks\.(?P<block>\d+)\.",
        _BLOCK,
        [
            (r"(?P<part>norm[12])", r"\g<part>"),
            (r"attn\.(?P<part>query|key|value)", r"attention/\g<part>"),
            (r"attn\.proj", "attention/output"),
            (r"attn", ""),
            *_MLP,
        ],
    ),
]
_CLIP_LAYERS = _with_prefix(
    r"encoder\.layers\.(?P<layer>\d+)\.",
    r"layer_\g<layer>/",
    [
        (r"self_attn\.q_proj", "attention/query"),
        (r"self_attn\.k_proj", "attention/key"),
        (r"self_attn\.v_proj", "attention/value"),
        (r"self_attn\.out_proj", "attention/output"),
        (r"layer_(?P<part>norm[12])", r"\g<part>"),
        *_MLP,
    ],
)
_CLIP_TEXT = [
    (r"embeddings\.token_embedding", "words"),
    (r"embeddings\.position_embedding", "positions"),
    (r"final_layer_norm", "norm"),
    *_CLIP_LAYERS,
]
_CLIP_VISION = [
    (r"embeddings", ""),
    (r"embeddings\.patch_embedding", "patches"),
    (r"embeddings\.position_embedding", "positions"),
    (r"pre_laye?rnorm", "first_norm"),
    (r"post_layernorm", "norm"),
    *_CLIP_LAYERS,
]


def _detr_layers(stack: str, path: str, attention: str, last_norm: str) -> Rules:
    return _with_prefix(
        rf"transformer\.{stack}\.layers\.(?P<layer>\d+)\.",
        rf"{path}/layer_\g<layer>/",
        [
            (r"self_attn\.(?P<part>query|key|value)", rf"{attention}/attention/\g<part>"),
            (r"self_attn\.out_proj", f"{attention}/attention/output"),
            (r"norm1", f"{attention}/norm"),
            (r"linear1", "feedforward/hidden"),
            (r"linear2", "feedforward/output"),
            (last_norm, "feedforward/norm"),
        ],
    )


# A ResNet, alone or inside DETR, named as in torchvision and timm or as in transformers.
RESNET = Layout(
    _with_prefix(
        r"(?:(?:model\.)?backbone\.(?:conv_encoder\.)?model\.|backbone\.0\.body\.|resnet\.)?",
        "appearance/",
        _TORCHVISION_RESNET + _TRANSFORMERS_RESNET,
    ),
    ("appearance/*",),
)
ROBERTA = Layout(
    _with_prefix(r"(?:roberta\.|transformer\.text_encoder\.)?", "text/", _ROBERTA), ("text/*",)
)
VIDEO_SWIN = Layout(_with_prefix(r"(?:backbone\.)?", "motion/", _VIDEO_SWIN), ("motion/*",))
# The towers of CLIP or of OWL-ViT, and OWL-ViT's heads.
CLIP = Layout(
    [
        *_with_prefix(r"(?:owlvit\.)?text_model\.", "text/", _CLIP_TEXT),
        *_with_prefix(r"(?:owlvit\.)?vision_model\.", "vision/", _CLIP_VISION),
        (r"(?:owlvit\.)?(text_projection|visual_projection)", r"\1"),
        (r"layer_norm", "norm"),
        (r"(class_head|box_head)\.(\w+)", r"\1_\2"),
    ],
    ("*",),
)
SIGLIP = Layout(
    [
        *CLIP.rules,
        (r"text_model\.head", "head"),
        (r"(?:vision_model\.head)?", ""),
        *_with_prefix(
            r"vision_model\.head\.",
            "",
            [
                (r"attention\.(query|key|value)", r"attention/\1"),
                (r"attention\.out_proj", "attention/output"),
                (r"layernorm", "norm2"),
                *_MLP,
            ],
        ),
    ],
    ("*",),
)
SMOLVLM = Layout(
    [
        *_with_prefix(r"model\.vision_model\.", "vision/", _CLIP_VISION),
        (r"model\.connector\.modality_projection\.proj", "connector"),
        (r"model\.text_model\.embed_tokens", "words"),
        (r"model\.text_model\.norm", "norm"),
        (r"lm_head", "head"),
        *_with_prefix(
            r"model\.text_model\.layers\.(?P<layer>\d+)\.",
            r"layer_\g<layer>/",
            [
                (r"input_layernorm", "norm1"),
                (r"self_attn\.q_proj", "query"),
                (r"self_attn\.k_proj", "key"),
                (r"self_attn\.v_proj", "value"),
                (r"self_attn\.o_proj", "attention_output"),
                (r"post_attention_layernorm", "norm2"),
                (r"mlp\.(?P<part>gate|up|down)_proj", r"\g<part>"),
            ],
        ),
    ],
    ("*",),
)
# The parts of MDETR with which the OmniSTVG paper initialises OmniTube.
MDETR = Layout(
    RESNET.rules + ROBERTA.rules + _detr_layers("encoder", "encoder", "self", "norm2"),
    (*RESNET.fills, *ROBERTA.fills, "encoder/layer_*"),
)
# The authors' code also loads the decoder. MDETR's last box layer gives absolute boxes and ours
# gives offsets from an anchor, so that layer keeps its zeros.
MDETR_WITH_DECODER = Layout(
    [
        *MDETR.rules,
        (r"input_proj", "appearance_projection"),
        (r"transformer\.resizer\.fc", "text_projection"),
        (r"transformer\.resizer\.layer_norm", "text_norm"),
        *_detr_layers("decoder", "spatial_decoder", "spatial", "norm4"),
        (r"transformer\.decoder\.layers\.(\d+)\.norm3", r"spatial_decoder/layer_\1/cross/norm"),
        (r"transformer\.decoder\.norm", "spatial_decoder/norm"),
        (r"bbox_embed\.layers\.([01])", r"spatial_decoder/box_head/layer_\1"),
    ],
    (
        *MDETR.fills,
        "appearance_projection/*",
        "text_projection/*",
        "text_norm/*",
        "spatial_decoder/layer_*/spatial/*",
        "spatial_decoder/layer_*/feedforward/*",
        "spatial_decoder/layer_*/cross/norm/*",
        "spatial_decoder/norm/*",
        "spatial_decoder/box_head/layer_*",
    ),
)
_SAM_MLP = [(r"proj_in", "layer_0"), (r"layers\.0", "layer_1"), (r"proj_out", "output")]
_SAM_FEEDFORWARD = [(r"mlp\.proj_in", "hidden"), (r"mlp\.proj_out", "output")]
_SAM_ATTENTION = [
    (r"q_proj", "query"),
    (r"k_proj", "key"),
    (r"v_proj", "value"),
    (r"o_proj", "output"),
]
_HIERA = [
    (r"backbone", ""),
    (r"backbone\.patch_embed\.projection", "patches"),
    (r"neck\.convs\.(\d)", r"lateral_\1"),
    *_with_prefix(
        r"backbone\.blocks\.(\d+)\.",
        r"layer_\1/",
        [
            (r"attn\.(query|key|value)", r"\2"),
            (r"attn\.proj", "attention_output"),
            (r"layer_(norm\d)", r"\2"),
            (r"proj", "shortcut"),
            *_SAM_FEEDFORWARD,
        ],
    ),
]
_SAM_DECODER = [
    *_with_prefix(r"iou_prediction_head\.", "quality/", _SAM_MLP),
    *_with_prefix(r"pred_obj_score_head\.", "presence/", _SAM_MLP),
    *_with_prefix(r"output_hypernetworks_mlps\.(\d)\.", r"filter_\1/", _SAM_MLP),
    *_with_prefix(r"transformer\.final_attn_token_to_image\.", "to_image/", _SAM_ATTENTION),
    (r"transformer\.layer_norm_final_attn", "to_image_norm"),
    *_with_prefix(
        r"transformer\.layers\.(\d)\.",
        r"layer_\1/",
        [
            *_with_prefix(r"self_attn\.", "self/", _SAM_ATTENTION),
            *_with_prefix(r"cross_attn_token_to_image\.", "to_image/", _SAM_ATTENTION),
            *_with_prefix(r"cross_attn_image_to_token\.", "to_tokens/", _SAM_ATTENTION),
            *_with_prefix("", "feedforward/", _SAM_FEEDFORWARD),
            (r"layer_norm1", "self_norm"),
            (r"layer_norm2", "to_image_norm"),
            (r"layer_norm3", "feedforward/norm"),
            (r"layer_norm4", "to_tokens_norm"),
        ],
    ),
    (r"(\w+)", r"\1"),
]
_SAM_MEMORY_ATTENTION = [
    *_with_prefix(r"self_attn\.", "self_", _SAM_ATTENTION),
    *_with_prefix(r"cross_attn_image\.", "cross_", _SAM_ATTENTION),
    (r"layer_(norm\d)", r"\2"),
    (r"linear1", "hidden"),
    (r"linear2", "output"),
]
_SAM_MEMORY_ENCODER = [
    (r"mask_downsampler\.layers\.(\d)\.conv", r"down_\1"),
    (r"mask_downsampler\.layers\.(\d)\.layer_norm", r"down_norm_\1"),
    (r"mask_downsampler\.final_conv", "mask_projection"),
    (r"memory_fuser\.layers\.(\d)\.?(\w*)", r"layer_\1/\2"),
    (r"(\w+)", r"\1"),
]
SAM = Layout(
    [
        ("", ""),
        *_with_prefix(r"vision_encoder\.", "image_encoder/", _HIERA),
        (r"mask_decoder\.conv_s0", "image_encoder/fine"),
        (r"mask_decoder\.conv_s1", "image_encoder/middle"),
        *_with_prefix(r"mask_decoder\.", "mask_decoder/", _SAM_DECODER),
        *_with_prefix(r"object_pointer_proj\.", "mask_decoder/pointer/", _SAM_MLP),
        (r"shared_image_embedding", "mask_decoder/prompt"),
        (r"prompt_encoder\.(\w+_embed)", r"mask_decoder/prompt/\1"),
        *_with_prefix(r"memory_encoder\.", "memory_encoder/", _SAM_MEMORY_ENCODER),
        *_with_prefix(
            r"memory_attention\.layers\.(\d)\.",
            r"memory_attention/layer_\1/",
            _SAM_MEMORY_ATTENTION,
        ),
        (r"memory_attention\.layer_norm", "memory_attention/norm"),
        (r"temporal_positional_encoding_projection_layer", "memory_attention/pointer_positions"),
    ],
    ("*",),
)
