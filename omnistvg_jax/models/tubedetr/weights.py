"""Loads TubeDETR's authors' checkpoints, or the MDETR checkpoint that its training starts from."""

import logging
import pathlib

from omnistvg_jax.core.arrays import Params
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.typed import Record
from omnistvg_jax.formats import weight_files
from omnistvg_jax.models.omnitube.weights import locate_all
from omnistvg_jax.pretrained.convert import convert
from omnistvg_jax.pretrained.layouts import MDETR, Layout

_log = logging.getLogger(__name__)
_URLS = {
    "mdetr": weight_files.MDETR,
    "tubedetr": "https://github.com/antoyang/TubeDETR#available-checkpoints",
}
_UNUSED = ("time_embed.te", "pooler.dense.weight", "pooler.dense.bias")


class TubeDetrWeights(Record):
    pretrained: bool
    mdetr: str
    tubedetr: str


def locate(weights: TubeDetrWeights) -> dict[str, pathlib.Path]:
    kind = "tubedetr" if weights.tubedetr else "mdetr"
    if not (weights.pretrained and (source := getattr(weights, kind))):
        return {}
    return locate_all({kind: source}, _URLS)


def load(weights: TubeDetrWeights, expected: Params, num_queries: int) -> Params:
    for kind, path in locate(weights).items():
        tensors = weight_files.read(path)
        if "query_embed.weight" in tensors:  # MDETR has a hundred queries.
            tensors["query_embed.weight"] = tensors["query_embed.weight"][:num_queries]
        layout = _layout(trained=kind == "tubedetr", several=num_queries > 1)
        converted = convert(tensors, layout, expected, str(path))
        unread = [name for name in converted.spare if not name.endswith(_UNUSED)]
        if kind == "tubedetr" and unread:
            raise UserError(f"{path} is another variant of TubeDETR: it also has {unread[0]}.")
        _log.info("%s: %s", path, converted)
        return converted.params
    return {}


def _layout(*, trained: bool, several: bool) -> Layout:
    """Anchors need a last box layer of offsets, which neither kind of file has."""
    in_decoder = {
        r"self_attn\.(?P<part>query|key|value)": r"self/attention/\g<part>",
        r"self_attn\.out_proj": "self/attention/output",
        r"cross_attn_image\.(?P<part>query|key|value)": r"cross/attention/\g<part>",
        r"cross_attn_image\.out_proj": "cross/attention/output",
        "norm1": "self/norm",
        "norm3": "cross/norm",
        "linear1": "feedforward/hidden",
        "linear2": "feedforward/output",
        "norm4": "feedforward/norm",
    }
    rules = {
        "input_proj": "appearance_projection",
        r"transformer\.resizer\.fc": "text_projection",
        r"transformer\.resizer\.layer_norm": "text_norm",
        r"transformer\.decoder\.norm": "norm",
        "query_embed": "queries",
        r"bbox_embed\.layers\.([01])": r"box_head/layer_\1",
        **({} if several else {r"bbox_embed\.layers\.2": "box_head/output"}),
        r"transformer\.(fast_encoder|fast_residual)": r"encoder/\1",
        r"sted_embed\.layers\.0": "boundary_head/layer_0",
        r"sted_embed\.layers\.1": "boundary_head/output",
        **{
            rf"transformer\.decoder\.layers\.(\d+)\.{name}": rf"decoder_\1/{path}"
            for name, path in in_decoder.items()
        },
    }
    from_mdetr = *MDETR.fills, "*_projection/*", "decoder_*", "queries/*", "box_head/layer*"
    return Layout([*MDETR.rules, *rules.items()], ("*",) if trained else from_mdetr)
