"""How published checkpoints name the modules that this package has.

A rule is a regular expression for a PyTorch module's name, and that module's path here. The
first rule that matches applies.
"""

import dataclasses

Rules = list[tuple[str, str]]


@dataclasses.dataclass(frozen=True)
class Layout:
    rules: Rules
    fills: tuple[str, ...]  # Patterns of the parameters that the checkpoint must supply.


def _under(prefix: str, path: str, rules: Rules) -> Rules:
    return [(prefix + name, path + target) for name, target in rules]


_BLOCK = r"stage\g<stage>_\g<block>/"
_TORCHVISION_RESNET = [
    (r"conv1", "stem"),
    (r"bn1", "stem/norm"),
    *_under(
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
_TRANSFORMERS_RESNET = _under(r"embedder\.embedder\.", "stem", _CONV_NORM) + [
    rule
    for stage in range(4)
    for name, target in [
        ("shortcut", "shortcut"),
        *((rf"layer\.{n}", f"conv{n + 1}") for n in range(3)),
    ]
    for rule in _under(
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
    *_under(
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
    *_under(
        r"layers\.(?P<stage>\d)\.blocks\.(?P<block>\d+)\.",
        _BLOCK,
        [
            (r"(?P<part>norm[12])", r"\g<part>"),
            (r"attn\.(?P<part>query|key|value)", r"attention/\g<part>"),
            (r"attn\.proj", "attention/output"),
            (r"attn", ""),
            (r"mlp\.fc1", "hidden"),
            (r"mlp\.fc2", "output"),
        ],
    ),
]
_CLIP_LAYERS = _under(
    r"encoder\.layers\.(?P<layer>\d+)\.",
    r"layer_\g<layer>/",
    [
        *(
            (rf"self_attn\.{name[0]}_proj", f"attention/{name}")
            for name in ("query", "key", "value")
        ),
        (r"self_attn\.out_proj", "attention/output"),
        (r"layer_(?P<part>norm[12])", r"\g<part>"),
        (r"mlp\.fc1", "hidden"),
        (r"mlp\.fc2", "output"),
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
    return _under(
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


# Alone or inside DETR, in the names of torchvision and timm, or of transformers.
RESNET = Layout(
    _under(
        r"(?:(?:model\.)?backbone\.(?:conv_encoder\.)?model\.|backbone\.0\.body\.|resnet\.)?",
        "appearance/",
        _TORCHVISION_RESNET + _TRANSFORMERS_RESNET,
    ),
    ("appearance/*",),
)
ROBERTA = Layout(
    _under(r"(?:roberta\.|transformer\.text_encoder\.)?", "text/", _ROBERTA), ("text/*",)
)
VIDEO_SWIN = Layout(_under(r"(?:backbone\.)?", "motion/", _VIDEO_SWIN), ("motion/*",))
# The towers of CLIP or of OWL-ViT, and OWL-ViT's heads.
CLIP = Layout(
    [
        *_under(r"(?:owlvit\.)?text_model\.", "text/", _CLIP_TEXT),
        *_under(r"(?:owlvit\.)?vision_model\.", "vision/", _CLIP_VISION),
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
        *_under(
            r"vision_model\.head\.",
            "",
            [
                (r"attention\.(query|key|value)", r"attention/\1"),
                (r"attention\.out_proj", "attention/output"),
                (r"layernorm", "norm2"),
                (r"mlp\.fc1", "hidden"),
                (r"mlp\.fc2", "output"),
            ],
        ),
    ],
    ("*",),
)
# What the paper takes from MDETR.
MDETR = Layout(
    RESNET.rules + ROBERTA.rules + _detr_layers("encoder", "encoder", "self", "norm2"),
    (*RESNET.fills, *ROBERTA.fills, "encoder/layer_*"),
)
# The authors' code takes more. MDETR's last box layer gives absolute boxes and ours gives offsets
# from an anchor, so that layer keeps its zeros.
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
