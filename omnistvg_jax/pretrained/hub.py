"""Builds frozen towers from the config and the weights of a Hugging Face model."""

import functools
import itertools
import pathlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

import omnistvg_jax
from omnistvg_jax.core import storage
from omnistvg_jax.core.arrays import stack
from omnistvg_jax.core.batching import Batcher
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import mapped_weights, weight_files
from omnistvg_jax.networks import precision
from omnistvg_jax.networks.attention import BlockSpec
from omnistvg_jax.networks.backbones import clip
from omnistvg_jax.pretrained import convert
from omnistvg_jax.pretrained.layouts import Layout

# Maps a function from examples to their outputs, and some examples, to those examples' outputs.
OutputCache = Callable[[Callable[[Iterable[Any]], Iterator[Any]], Iterable[Any]], Iterator[Any]]
_IMAGES_PER_ACCELERATOR = 16


def canonical_name(source: str) -> str:
    """Returns a hub name unchanged, and a folder as an absolute path."""
    path = pathlib.Path(source).expanduser()
    return str(path.resolve()) if source and path.is_dir() else source


def identity(source: str, *, dated: bool = True) -> str:
    """Returns a digest that changes with the weights and, if `dated`, with their file's date."""
    return storage.fingerprint_files([weight_files.locate(source)], dated=dated)


def local_devices() -> Devices:
    return Devices(jax.local_devices())


def images_per_device() -> int:
    """An accelerator needs a batch to be busy. On a CPU, a batch is no faster than one image."""
    return 1 if jax.default_backend() == "cpu" else _IMAGES_PER_ACCELERATOR


def text_tower(config: Any) -> clip.TextTower:
    text = config.text_config
    spec = _tower_spec(text, text.max_position_embeddings)
    return clip.TextTower(spec, text.vocab_size, causal=config.model_type != "siglip")


def vision_tower(config: Any, *, low_precision: bool = False) -> clip.VisionTower:
    """With `low_precision`, the tower computes in bfloat16 on devices where that is faster."""
    vision, class_token = config.vision_config, config.model_type not in ("siglip", "smolvlm")
    positions = class_token + (vision.image_size // vision.patch_size) ** 2
    spec = _tower_spec(vision, positions, **(low_precision_options() if low_precision else {}))
    return clip.VisionTower(spec, vision.patch_size, class_token)


def low_precision_options() -> dict[str, Any]:
    """Returns the fields of a `BlockSpec` that select bfloat16 on devices where that is faster."""
    dtype = precision.resolve_dtype("auto")
    return {"dtype": dtype, "bfloat16_matmuls": precision.use_cpu_bfloat16()}


def _tower_spec(config: Any, positions: int, **options: Any) -> clip.TowerSpec:
    if config.hidden_act not in clip.ACTIVATIONS:
        raise UserError(f"Towers with the activation {config.hidden_act!r} are not supported.")
    sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
    block = BlockSpec(*sizes, activation=clip.ACTIVATIONS[config.hidden_act], **options)
    return clip.TowerSpec(block, config.num_hidden_layers, positions, config.layer_norm_eps)


class Tower:
    """A Flax module with published weights, which a `Batcher` runs on one device or several.

    The weights are downloaded at once, but are read only when the tower first has to compute.
    """

    cache: OutputCache | None = None  # If it is set, it decides which examples are computed.

    def __init__(
        self,
        module: nn.Module,
        source: str,
        layout: Layout,
        example: Any,
        *,
        part: str = "",
        devices: Devices | None = None,
    ) -> None:
        """`example` is one unbatched input, or a tuple. `part` is the module's path in `layout`.

        Without `devices`, each call runs on the calling thread's `jax.default_device`.
        """

        def apply(params: Any, inputs: Any) -> Any:
            return module.apply({"params": params}, *jax.tree.leaves(inputs))

        @functools.cache
        def load(used: tuple[Any, ...]) -> Any:
            inputs = jax.tree.leaves(stack([example], 1))
            params = read_params(module, source, layout, inputs, part=part)
            return jax.device_put(params, Devices(used).replicated)

        weight_files.locate(source)
        self._devices, self._params, self._loading = devices, load, threading.Lock()
        self._batcher = functools.cache(lambda size, used: Batcher(apply, size, Devices(used)))

    def __call__(self, examples: Iterable[Any], per_device: int = 1) -> Iterator[Any]:
        """Yields the outputs for each example, in order. The examples must have the same shape."""
        compute = functools.partial(self._compute, per_device=per_device)
        return self.cache(compute, examples) if self.cache else compute(examples)

    def _compute(self, examples: Iterable[Any], per_device: int) -> Iterator[Any]:
        for first in (numbered := enumerate(examples)):  # With no example, nothing is loaded.
            used = tuple(self._devices.all) if self._devices else (_default_device(),)
            with self._loading:
                params, batcher = self._params(used), self._batcher(per_device, used)
            results = batcher(params, itertools.chain([first], numbered))
            yield from (outputs for _, outputs in results)


def _default_device() -> Any:
    chosen = jax.default_device.value  # A device, the name of a platform, or None.
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def read_params(
    module: nn.Module, source: str, layout: Layout, inputs: Iterable[Any], *, part: str = ""
) -> Any:
    """Returns the module's parameters for those inputs. They are converted only the first time."""
    file = weight_files.locate(source)
    spec = getattr(getattr(module, "vision", module), "spec", None)
    # These kernels are cast once, rather than in every call.
    halved = ["layer_*/kernel", "vision/layer_*/kernel"]
    halved *= bool(spec and hasattr(spec, "block") and spec.block.matmul_dtype == jnp.bfloat16)

    def converted() -> Any:
        shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)["params"]
        expected = traverse_util.flatten_dict({part: shapes} if part else shapes, sep="/")
        tensors = weight_files.read(file, lambda name: convert.is_needed(name, layout, expected))
        return convert.convert(tensors, layout, expected, source, bfloat16=halved).params

    # The first part of the key stands for the weights, and the rest for how they are converted.
    files = [str(file.resolve()), storage.fingerprint_files([file])]
    code = omnistvg_jax.__version__, storage.sha256(pathlib.Path(convert.__file__))
    network = re.sub(" at 0x[0-9a-f]+", "", repr(module))  # Without its functions' addresses.
    flat = mapped_weights.cached([files, code, network, repr(layout), part, halved], converted)
    params = traverse_util.unflatten_dict(flat, sep="/")
    return params[part] if part else params
