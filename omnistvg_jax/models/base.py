"""What the runner and the trainer know of a model. Only `loss` and `infer` are traced."""

import abc
import dataclasses
import functools
import inspect
import pathlib
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util
from jax.interpreters import partial_eval

from omnistvg_jax.core import errors, user_code
from omnistvg_jax.core.arrays import Batch, Gather, Params, stack
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import Recipe
from omnistvg_jax.core.typed import Record
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.media.sampling import SampledFrames
from omnistvg_jax.media.video import Video
from omnistvg_jax.models import mutable
from omnistvg_jax.models.calibration import Calibration
from omnistvg_jax.ops.matching import Matcher
from omnistvg_jax.pipelines.checks.diagnostics import Problem
from omnistvg_jax.pipelines.splits import Split

Sample = Any  # A task's own kind, from `pipelines/records.py`. Its length is that of its video.
WindowOutputs = Iterable[
    tuple[slice, Any]
]  # The samples that each pass saw, and `infer`'s outputs.
Rng = np.random.Generator


@dataclasses.dataclass(frozen=True)
class DecodeOptions:
    """What a user asks of the answer."""

    subject: bool = False  # Only the one best tube for the sentence's subject, however poor.
    threshold: float | None = None  # The chance below which an object is not found.


class Engine(abc.ABC):
    """Whatever grounds a sentence in a raw video, trained or not."""

    NAME: str

    @abc.abstractmethod
    def identity(self) -> object:
        """Returns JSON that differs between engines whose answers may, trained weights apart."""

    @abc.abstractmethod
    def check_sentence(self, sentence: str, wanted: DecodeOptions) -> None:
        """Refuses a sentence before any frame is read."""

    @abc.abstractmethod
    def encode_video(self, video: Video, most: int) -> SampledFrames:
        """Does all the work that does not depend on the sentence, on at most `most` samples."""

    @abc.abstractmethod
    def build_query(
        self, watched: SampledFrames, sentence: str, wanted: DecodeOptions
    ) -> Sample: ...

    @abc.abstractmethod
    def decode(self, question: Sample, passes: WindowOutputs, wanted: DecodeOptions) -> Grounding:
        """Its words count from 0."""


@dataclasses.dataclass(frozen=True, eq=False)
class Model(Engine):
    """An engine that can be trained. A subclass gives its two fields types of its own."""

    CONSTANTS: ClassVar[tuple[str, ...]] = ()  # Patterns of parameters that no config can train.
    SLOTS: ClassVar[tuple[str, ...]] = ("model", "loss")  # The fields that `config.code` may have.
    OPTIONAL_PARTS: ClassVar[tuple[str, ...]] = ()  # Configs name them, though a variant has none.
    WORKS_UNTRAINED: ClassVar[bool] = False  # If so, a checkpoint has to beat step 0.
    config: Recipe
    assets: Record  # What it fits to its training split, such as a vocabulary.

    @classmethod
    def read(cls, config: Mapping[str, Any], assets: Mapping[str, Any]) -> Self:
        """Refuses a config that cannot work. With no assets, it takes only random inputs."""
        kinds = typing.get_type_hints(cls)
        model = cls(kinds["config"].read(config), kinds["assets"].read(assets, "assets"))
        for slot in model.config.code:
            if slot not in cls.SLOTS:
                raise errors.unknown_name_error("field of config.code", slot, cls.SLOTS)
            model.own_code(slot)
        if idle := model.config.options.keys() - (model.config.code.keys() - {"model"}):
            raise UserError(
                f"config.options.{min(idle)} is for no network, part or loss in config.code."
            )
        return model

    def own_code(self, slot: str) -> Callable[..., Any] | None:
        """Returns what `config.code` names for it, with its options."""
        if not (name := self.config.code.get(slot)):
            return None
        code, options = user_code.load(slot, name), self.config.options.get(slot, {})
        try:
            inspect.signature(code).bind_partial(**options)
        except TypeError as error:
            raise UserError(f"{name} cannot take config.options.{slot}: {error}.") from error
        return functools.partial(code, **options)

    def with_model_fields(self, **fields: Any) -> Self:
        """Returns the same model with other values in `config.model`."""
        model = dataclasses.replace(self.config.model, **fields)
        return dataclasses.replace(self, config=dataclasses.replace(self.config, model=model))

    def stored_assets(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self.assets).items() if value}

    def check_assets(self) -> None:
        """Raises a `ValueError` if stored assets lack what `fit` gives them."""

    def identity(self) -> object:
        return [type(self).__name__, dataclasses.asdict(self.config), self.stored_assets()]

    @property
    @abc.abstractmethod
    def network(self) -> nn.Module: ...

    @property
    def shapes(self) -> Params:
        return traverse_util.flatten_dict(_trace(self)[1]["params"], sep="/")

    def init(self, seed: int) -> Params:
        """Draws the parameters without running the network.

        Flax's `lazy_init` would run, and compile one by one, all operations that need no input.
        `jit` would compile a generator for each parameter, where this compiles one for each shape.
        """
        traced, shapes = _trace(self)
        draws, _ = partial_eval.dce_jaxpr(traced.jaxpr, True, instantiate=True)
        arguments = jax.tree.leaves(self.init_arguments(seed))
        values = jax.core.eval_jaxpr(draws, traced.consts, *arguments)
        variables = jax.tree.unflatten(jax.tree.structure(shapes), map(jax.numpy.asarray, values))
        return traverse_util.flatten_dict(variables["params"], sep="/")

    def init_arguments(self, seed: int) -> tuple[jax.Array, Any]:
        """XLA's own generator compiles and runs faster than JAX's default, Threefry."""
        return jax.random.key(seed, impl="rbg"), self.random_inputs(np.random.default_rng(0), 1, 1)

    def apply(
        self,
        params: Params,
        inputs: Any,
        key: jax.Array | None = None,
        matcher: Matcher | None = None,
    ) -> Any:
        """With a dropout key, the network runs as in training. It may have a field `matcher`."""
        network = self.network
        if matcher and hasattr(network, "matcher"):
            network = network.clone(matcher=matcher)
        variables = {"params": traverse_util.unflatten_dict(params, sep="/")}
        if key is None:
            return network.apply(variables, inputs, train=False)
        outputs, collections = network.apply(
            variables, inputs, train=True, rngs={"dropout": key}, mutable=mutable.COLLECTIONS
        )
        mutable.add(collections)
        return outputs

    def locate_weights(self) -> dict[str, pathlib.Path]:
        """Finds or downloads the pretrained files, or says where to get them."""
        return {}

    def pretrained(self) -> Params:
        """Returns those of the parameters that do not start at random."""
        return {}

    def frozen_at_random(self) -> list[str]:
        """Returns the default patterns of `optimizer.frozen` whose pretrained weights it lacks."""
        return []

    def calibration(self, stored: Mapping[str, Any] | None = None) -> Calibration | None:
        """Returns what makes chances of the scores from `decode`, and drops spare tubes, if any."""
        return None

    def without_data(self) -> Self:
        """Returns the model with its assets, if no training split is needed for them."""
        raise UserError("This model is fitted to its data, so only a trained run can be exported.")

    @abc.abstractmethod
    def fit(self, train: Split, read: Callable[[Any], Sample], *, inherit: bool) -> Self:
        """Returns the model with its assets. One that starts from a run has to `inherit` them."""

    def problems(self, truth: Grounding) -> Iterable[Problem]:
        """Lists, for `omnistvg check`, what this model cannot take of a sound record."""
        return ()

    def check_raw_video(self) -> None:
        """Refuses to go on if it can read only prepared data."""

    @abc.abstractmethod
    def max_tokens(self, split: Split) -> int:
        """Refuses a split that it cannot take, or returns its longest sentence's tokens."""

    @property
    def window(self) -> int:
        """The samples in each window of a long video."""
        return self.config.data.max_frames

    def passes(self, length: int) -> list[slice]:
        """Returns the samples of each pass over a video that is not seen in windows."""
        return [slice(0, length)]

    @abc.abstractmethod
    def inputs(self, question: Sample, part: slice, frames: int, tokens: int) -> Any:
        """Returns one example's inputs, padded to `frames` and to at least `tokens`."""

    @abc.abstractmethod
    def example(self, question: Sample, labels: Any, rng: Rng, frames: int, tokens: int) -> Batch:
        """Returns the same with its targets, augmented."""

    @abc.abstractmethod
    def fake_example(self, rng: Rng, frames: int) -> Batch:
        """Returns a random example."""

    def fake_batch(self, rng: Rng, videos: int, frames: int) -> Batch:
        batch = stack([self.fake_example(rng, frames) for _ in range(videos)], videos)
        return batch.replace(index=np.arange(videos, dtype=np.int32))

    def random_inputs(self, rng: Rng, videos: int, frames: int) -> Any:
        return self.fake_batch(rng, videos, frames).inputs

    def loss(
        self, params: Params, batch: Batch, key: jax.Array, matcher: Matcher, gather: Gather
    ) -> dict[str, jax.Array]:
        """Returns the weighted terms of each video's loss, [B] each."""
        outputs = self.apply(params, batch.inputs, key, matcher)
        with jax.named_scope("loss"):
            terms = self.config.loss(outputs, batch, matcher, gather)
            if own := self.own_code("loss"):
                terms |= own(outputs, batch, matcher)
        for name, term in terms.items():
            if np.shape(term) != batch.index.shape:
                raise UserError(
                    f"The loss term {name!r} must have one value for each video, "
                    f"{batch.index.shape}, not the shape {np.shape(term)}."
                )
        return terms

    @abc.abstractmethod
    def infer(self, params: Params, inputs: Any) -> Any:
        """Returns the outputs that `decode` reads."""


@functools.lru_cache(1)
def _trace(model: Model) -> tuple[Any, Any]:
    return jax.make_jaxpr(model.network.init, return_shape=True)(*model.init_arguments(0))
