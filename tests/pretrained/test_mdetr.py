"""The MDETR loader, on a file built from the PyTorch modules that MDETR is made of."""

import numpy as np
import pytest

from omnistvg_jax import tasks
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.networks.attention import BlockSpec, EncoderLayer
from tests import helpers, published_weights

torch = pytest.importorskip("torch")
SIZES = {"model__appearance__depths": "1,1,1,1", "model__appearance__width": 64}


@pytest.fixture(scope="module")
def mdetr(tmp_path_factory):
    modules = published_weights.mdetr_modules(helpers.tiny_config(**SIZES).model)
    tensors = published_weights.tensors_of(modules)
    for value in filter(torch.is_floating_point, tensors.values()):
        value.normal_(std=0.3)
    path = published_weights.save_mdetr(
        tensors, tmp_path_factory.mktemp("mdetr") / "checkpoint.pth"
    )
    return path, modules, tensors


def load(path, **overrides):
    config = helpers.tiny_config(
        **SIZES | {"model__anchors": "learned", "weights__mdetr": path} | overrides
    )
    return tasks.for_config(config).model.pretrained()


def test_the_paper_takes_the_backbones_and_an_encoder_that_computes_the_same(mdetr):
    path, modules, _ = mdetr
    params = load(path)
    assert {name.split("/")[0] for name in params} == {"appearance", "text", "encoder"}

    x = np.random.default_rng(0).normal(size=(2, 5, 16)).astype(np.float32)
    mask = np.arange(5) < np.array([[5], [3]])
    reference = modules["transformer.encoder.layers.0"].eval()
    expected = reference(torch.tensor(x), src_key_padding_mask=torch.tensor(~mask)).detach().numpy()
    layer = {k.removeprefix("encoder/"): v for k, v in params.items() if "encoder/" in k}
    variables = {"params": helpers.traverse_util.unflatten_dict(layer, sep="/")["layer_0"]}
    actual = EncoderLayer(BlockSpec(16, 2, 16)).apply(variables, x, 0.0, mask, train=False)
    assert helpers.relative_error(actual[mask], expected[mask]) < 1e-4


def test_the_release_also_takes_the_decoder_but_not_the_absolute_box_layer(mdetr):
    path, _, tensors = mdetr
    params = load(path, weights__mdetr_decoder=True)
    decoder = "transformer.decoder.layers.0"
    pairs = {
        "appearance_projection/kernel": tensors["input_proj.weight"][:, :, 0, 0].T,
        "text_norm/scale": tensors["transformer.resizer.layer_norm.weight"],
        "spatial_decoder/layer_0/spatial/attention/key/kernel": (
            tensors[f"{decoder}.self_attn.in_proj_weight"][16:32].T
        ),
        "spatial_decoder/layer_0/cross/norm/bias": tensors[f"{decoder}.norm3.bias"],
        "spatial_decoder/layer_0/feedforward/norm/bias": tensors[f"{decoder}.norm4.bias"],
        "spatial_decoder/box_head/layer_1/kernel": tensors["bbox_embed.layers.1.weight"].T,
    }
    for name, expected in pairs.items():
        np.testing.assert_array_equal(params[name], expected, err_msg=name)
    assert "spatial_decoder/box_head/output/kernel" not in params


def test_a_model_of_another_size_gets_the_three_lists(mdetr):
    with pytest.raises(UserError) as caught:
        load(mdetr[0], model__encoder_layers=2, model__feedforward=32)
    missing, rest = str(caught.value).split("misshapen:")
    misshapen, spare = rest.split("spare:")
    assert "16 missing" in missing and "encoder/layer_1/" in missing
    assert "linear1.weight gives (16, 16) where encoder/layer_0/feedforward/hidden" in misshapen
    assert "backbone.0.body.fc.weight" in spare


def test_a_download_that_was_cut_short_is_named(mdetr, tmp_path):
    (cut := tmp_path / "cut.pth").write_bytes(mdetr[0].read_bytes()[:100_000])
    with pytest.raises(UserError, match=r"cut\.pth is not a whole"):
        load(cut)
