"""The config fields that all models share. docs/configuration.md explains them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from omnistvg_jax.core import batch_stages
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.typed import BelowOne, Count, Fraction, Positive, Record, Weight, Width

PATH_FIELDS = "source", "features", "prepared_dir"  # The fields of `DataConfig` that hold paths.
_MAX_BATCH_SIZE = 65536
Size = Annotated[int, Field(ge=1, le=4096)]
Scaling = Literal["none", "linear", "sqrt"]  # With the batch size over `base_batch_size`.
OptionalCount = Annotated[int, Field(ge=0, le=10**12)]  # 0 turns the field off.


def _unconverted(value: Any, validate: pydantic.ValidatorFunctionWrapHandler) -> Any:
    """Keeps 2 from becoming 2.0, in a field whose spelling is part of the prepared data's name."""
    converted = validate(value)
    return value if isinstance(value, int) else converted


class DataConfig(Record):
    builder: str  # A name in `data/`.
    builder_code: str = ""  # The registry sets it to `config.code.builder`.
    source: str
    generated_videos: Annotated[int, Field(ge=0, le=100_000)]
    prepared_dir: str
    val_fraction: BelowOne
    held_out: BelowOne = 0.0  # The `val_fraction` of a source that has no validation split.
    max_skipped: Fraction  # The fraction of records that may be unusable, or give NaN.
    max_frames: Size
    buckets: Annotated[int, Field(ge=1, le=32)]
    fill_buckets: bool  # Extends each temporal crop to its bucket's length, instead of padding.

    def __post_init__(self) -> None:
        for name in ("source", "features"):
            if "://" in (path := getattr(self, name, "")):
                raise UserError(
                    f"config.data.{name} must be a folder on the machine that prepares the data, "
                    f"not {path!r}."
                )


class TubeDataConfig(DataConfig):
    fps: Annotated[Positive, pydantic.WrapValidator(_unconverted)]
    max_frames: Annotated[int, Field(ge=2, le=4096)]
    position_base: Literal["auto", 0, 1]


class VideoDataConfig(TubeDataConfig):
    canvas: Annotated[tuple[Size, ...], Field(min_length=2, max_length=2)]


class CandidateDataConfig(TubeDataConfig):
    detector: str
    scorer: str
    candidates: Annotated[int, Field(ge=1, le=64)]
    labelled: Literal["auto", "subject", "all"]
    verifier: str = "none"  # A config from before the verifier lacks the field.


class FeatureDataConfig(DataConfig):
    features: str
    resplit: Literal["", "len", "mom", "cd"]
    video_features: Annotated[tuple[str, ...], Field(min_length=1, max_length=8)]
    video_widths: tuple[Annotated[int, Field(ge=1, le=65536)], ...]
    extractor: str
    clip_seconds: Annotated[float, Field(ge=0.01, le=3600), pydantic.WrapValidator(_unconverted)]
    sentence_features: str
    sentence_encoder: str
    sentence_width: Width

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.video_features) != len(self.video_widths):
            raise UserError("config.data.video_widths needs one number for each of video_features.")


class AugmentConfig(Record):
    temporal_crop: Fraction

    def switched_off(self) -> Self:
        return dataclasses.replace(self, temporal_crop=0.0)


class NetworkConfig(Record):
    dtype: Literal["auto", "float32", "bfloat16"]
    fused_attention: bool
    remat: bool
    width: Width
    heads: Count
    feedforward: Count
    dropout: BelowOne


class ParallelConfig(Record):
    mode: Literal["jit", "pmap"]
    fsdp: Count
    memory_gib: Weight = 0.0  # What training may use on each device; 0 asks the devices.

    def __post_init__(self) -> None:
        if self.mode == "pmap" and self.fsdp > 1:
            raise UserError(
                "config.parallel.fsdp needs parallel.mode=jit; pmap keeps whole copies."
            )


class OptimizerConfig(Record):
    name: Literal["adamw", "lamb", "muon"]
    scaling: Scaling
    base_batch_size: Count
    learning_rate: Weight
    part_rates: Mapping[str, Weight] = dataclasses.field(default_factory=dict)
    rate_factor: Weight = 1.0  # Multiplies all the rates above.
    frozen: tuple[str, ...]
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.999
    scaled_betas: Literal["none", "beta2", "both"] = "none"
    weight_decay: Weight
    clip_norm: Positive
    # "by_part" follows `linear_parts`, `drop_after` and `drops`, and the others ignore them.
    schedule: Literal["by_part", "constant", "cosine", "inverse_sqrt"] = "by_part"
    linear_parts: tuple[str, ...]  # Top-level submodules whose rate decays linearly.
    warmup: BelowOne
    warmup_examples: OptionalCount = 0  # Overrides `warmup`.
    warmup_scaling: Scaling = "none"
    cooldown: Fraction = 0.0
    drop_after: Fraction
    drops: Count = 1
    ema_decay: BelowOne

    def __post_init__(self) -> None:
        if self.schedule == "inverse_sqrt" and not (self.warmup or self.warmup_examples):
            raise UserError(
                "config.optimizer.schedule=inverse_sqrt takes its time scale from the warm-up. "
                "Set optimizer.warmup or optimizer.warmup_examples above 0."
            )


class TrainConfig(Record):
    batch_size: Annotated[int, Field(ge=1, le=_MAX_BATCH_SIZE)]
    double_batch_at: tuple[Count, ...] = ()  # Numbers of examples seen.
    group_size: OptionalCount = 0  # The most videos that are drawn together, with one length.
    accumulate: Count
    epochs: Annotated[int, Field(ge=1, le=100_000)]
    steps: Annotated[int, Field(ge=0, le=10**9)]
    min_steps: Annotated[int, Field(ge=0, le=10**9)] = 0  # However few videos the epochs have.
    log_every: Count
    statistics_every: OptionalCount = 100  # For the noise scale and the update-to-weight ratios.
    checkpoint_every: OptionalCount  # In steps. It overrides `checkpoint_examples`.
    checkpoint_examples: OptionalCount = 0
    checkpoint_minutes: Positive = 15.0
    keep_checkpoints: Annotated[int, Field(ge=0)] = 2  # Besides the best one; 0 keeps all.
    overfit: bool = False  # What `train --overfit` sets.
    eval_every: OptionalCount  # In steps. It overrides `eval_examples`.
    eval_examples: OptionalCount = 0
    best_by: str
    max_skipped: Count  # The number of consecutive non-finite steps that stops the run.
    then_evaluate: bool = False
    paper_row: Literal["", "OmniTube", "Baseline"] = ""  # The paper's scores to print beside ours.

    def __post_init__(self) -> None:
        if self.accumulate > self.batch_size:
            raise UserError(
                f"config.train.accumulate must be from 1 to {self.batch_size}, the batch size, "
                f"not {self.accumulate}."
            )
        if self.batch_size << len(self.double_batch_at) > _MAX_BATCH_SIZE:
            raise UserError(
                f"config.train.double_batch_at doubles the batch of {self.batch_size} "
                f"{len(self.double_batch_at)} times, which is beyond {_MAX_BATCH_SIZE}."
            )
        for name in ("eval", "checkpoint"):
            if not (getattr(self, f"{name}_every") or getattr(self, f"{name}_examples")):
                raise UserError(
                    f"config.train.{name}_every and train.{name}_examples are both 0. Set one."
                )

    @property
    def stages(self) -> list[batch_stages.Stage]:
        return batch_stages.doubling(self.batch_size, self.double_batch_at)

    def stage_after(self, steps: int) -> batch_stages.Stage:
        """Returns the stage of the next step."""
        return [stage for stage in self.stages if stage.first_step <= steps][-1]

    def examples_after(self, steps: int) -> int:
        return self.stage_after(steps).examples_after(steps)

    def count_steps(self, videos: int) -> int:
        examples = self.epochs * videos
        last = [stage for stage in self.stages if stage.first_example <= examples][-1]
        return self.steps or max(last.steps_for(examples), self.min_steps)

    def validates_after(self, step: int) -> bool:
        return self._ends_interval(step, self.eval_every, self.eval_examples)

    def saves_after(self, step: int) -> bool:
        return self._ends_interval(step, self.checkpoint_every, self.checkpoint_examples)

    @property
    def may_skip_saves(self) -> bool:
        """A run that names the steps to save at, or keeps all checkpoints, gets every one."""
        return bool(self.keep_checkpoints and not self.checkpoint_every)

    def _ends_interval(self, step: int, steps: int, examples: int) -> bool:
        """Tells whether `step`, counted from 1, reaches or passes a multiple of the interval."""
        if steps:
            return step % steps == 0
        return self.examples_after(step) // examples > self.examples_after(step - 1) // examples


class InferenceConfig(Record):
    videos_per_device: Size
    use_ema: bool
    # How the region-guided decoder combines a span's confidence with its predicted IoU.
    scoring: Literal["product", "sum", "confidence"] = "product"


class Recipe(Record):
    """A whole config, validated. A model's own config narrows the types of these fields."""

    task: str = ""
    model_name: str = ""  # A name in `models/registry.py`. Empty stands for the task's default.
    seed: Annotated[int, Field(ge=0, lt=2**31)]
    init_from: str
    matcher: Literal["host", "device"]
    parallel: ParallelConfig
    data: DataConfig
    augment: AugmentConfig
    model: NetworkConfig
    loss: Callable[..., Any]  # Maps (outputs, batch, matcher, gather) to the loss terms.
    optimizer: OptimizerConfig
    train: TrainConfig
    inference: InferenceConfig
    # The user's classes and functions, and their keyword arguments, by the slot that each fills.
    code: Mapping[str, str] = dataclasses.field(default_factory=dict)
    options: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
