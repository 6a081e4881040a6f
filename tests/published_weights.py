"""Files laid out and pickled like MDETR's and Video Swin's, from the modules they are made of."""

import argparse
import pathlib
import re

import numpy as np
import pytest

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")
nn = torch.nn


def mdetr_modules(model):
    """MDETR's modules by name, with random weights, at the sizes of a config's `model`."""
    torch.manual_seed(0)
    width, sizes = model.width, (model.width, model.heads, model.feedforward)
    text = transformers.RobertaConfig(
        vocab_size=model.text.vocabulary,
        hidden_size=model.text.width,
        num_hidden_layers=model.text.layers,
        num_attention_heads=model.text.heads,
        intermediate_size=4 * model.text.width,
        max_position_embeddings=514,
        type_vocab_size=1,
    )
    resnet = torchvision.models.ResNet(
        torchvision.models.resnet.Bottleneck, model.appearance.depths
    )
    for name, tensor in resnet.state_dict().items():
        if name.endswith("bn3.weight"):  # As after training; with ones, each block would double.
            tensor.fill_(0.1)
    modules = {
        "backbone.0.body": resnet,
        "input_proj": nn.Conv2d(2048, width, 1),
        "query_embed": nn.Embedding(100, width),
        "bbox_embed.layers": nn.ModuleList([nn.Linear(width, n) for n in (width, width, 4)]),
        "transformer.text_encoder": transformers.RobertaModel(text),
        "transformer.resizer.fc": nn.Linear(model.text.width, width),
        "transformer.resizer.layer_norm": nn.LayerNorm(width),
        "transformer.decoder.norm": nn.LayerNorm(width),
    }
    for index in range(model.encoder_layers):
        encoder = nn.TransformerEncoderLayer(*sizes, batch_first=True)
        modules[f"transformer.encoder.layers.{index}"] = encoder
    for index in range(model.decoder_layers):
        decoder = nn.TransformerDecoderLayer(*sizes)
        decoder.cross_attn_image, decoder.norm4 = decoder.multihead_attn, nn.LayerNorm(width)
        del decoder.multihead_attn, decoder.norm2
        modules[f"transformer.decoder.layers.{index}"] = decoder
    return modules


def tensors_of(modules):
    return {
        f"{prefix}.{name}": value
        for prefix, module in modules.items()
        for name, value in module.state_dict().items()
    }


def save_mdetr(tensors, path):
    """The weights to use are the moving average's, so the others are zeros."""
    stale = {name: torch.zeros(()).expand_as(value) for name, value in tensors.items()}
    flags = argparse.Namespace(lr=1e-4, output_dir=pathlib.Path("/checkpoint/%j"))
    optimizer = torch.optim.AdamW([torch.zeros(1)]).state_dict()
    content = {"model": stale, "model_ema": tensors, "optimizer": optimizer, "epoch": 39}
    torch.save(content | {"args": flags}, path)
    return path


def save_swin(model, path):
    """Writes torchvision's Video Swin under the names of the Kinetics-400 checkpoint."""

    def rename(name):
        name = re.sub(
            r"features\.([0246])\.(\d+)", lambda m: f"layers.{int(m[1]) // 2}.blocks.{m[2]}", name
        )
        name = re.sub(r"features\.([135])", lambda m: f"layers.{int(m[1]) // 2}.downsample", name)
        name = name.replace("mlp.0", "mlp.fc1").replace("mlp.3", "mlp.fc2")
        return name.replace("head", "cls_head.fc_cls") if "head" in name else f"backbone.{name}"

    tensors = {rename(name): value for name, value in model.state_dict().items()}
    meta = {"epoch": 30, "hook_msgs": {"best_score": np.float64(0.788)}}
    torch.save({"meta": meta, "state_dict": tensors}, path, _use_new_zipfile_serialization=False)
    return path
