"""The config fields that are no model's own. docs/configuration.md explains them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from omnistvg_jax.core import typed
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.typed import BelowOne, Count, Fraction, Record, Weight, between

PATH_FIELDS = "source", "features", "prepared_dir"  # The fields of `DataConfig` that hold paths.
_LOCAL = typed.Rule(
    lambda value: "://" not in value, "a folder on the machine that prepares the data"
)
_RATES = typed.Rule(
    lambda rates: all(map(between(0).holds, rates.values())), "at least 0 for each part"
)


class DataConfig(Record):
    builder: str
    source: Annotated[str, _LOCAL]
    generated_videos: Annotated[int, between(0, 100_000)]
    prepared_dir: str
    val_fraction: BelowOne
    held_out: BelowOne = 0.0  # The `val_fraction` of a source that has no validation split.
    max_skipped: Fraction
    max_frames: Annotated[int, between(1, 4096)]
    buckets: Annotated[int, between(1, 32)]
    fill_buckets: bool


class TubeDataConfig(DataConfig):
    fps: typed.Positive
    max_frames: Annotated[int, between(2, 4096)]
    position_base: Literal["auto", 0, 1]


class VideoDataConfig(TubeDataConfig):
    canvas: Annotated[tuple[int, int], typed.sizes(2, 2)]


class CandidateDataConfig(TubeDataConfig):
    detector: str
    scorer: str
    candidates: Annotated[int, between(1, 64)]
    labelled: Literal["auto", "subject", "all"]


class FeatureDataConfig(DataConfig):
    features: Annotated[str, _LOCAL]
    resplit: Literal["", "len", "mom", "cd"]
    video_features: tuple[str, ...]
    video_widths: Annotated[tuple[int, ...], typed.sizes(1, 8, 65536)]
    extractor: str
    clip_seconds: Annotated[float, between(0.01, 3600)]
    sentence_features: str
    sentence_encoder: str
    sentence_width: typed.Width

    def __post_init__(self) -> None:
        if len(self.video_features) != len(self.video_widths):
            raise UserError("config.data.video_widths needs one number for each of video_features.")


class AugmentConfig(Record):
    temporal_crop: Fraction


class NetworkConfig(Record):
    dtype: Literal["auto", "float32", "bfloat16"]
    fused_attention: bool
    remat: Literal[False, True]
    width: typed.Width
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
    name: Literal["adamw", "lamb"]
    scaling: Literal["none", "linear", "sqrt"]
    base_batch_size: Count
    learning_rate: Weight
    part_rates: Annotated[Mapping[str, float], _RATES] = dataclasses.field(default_factory=dict)
    frozen: tuple[str, ...]
    weight_decay: Weight
    clip_norm: typed.Positive
    linear_parts: tuple[str, ...]
    warmup: BelowOne
    drop_after: Fraction
    drops: Count = 1
    ema_decay: BelowOne


class TrainConfig(Record):
    batch_size: Annotated[int, between(1, 65536)]
    accumulate: Count
    epochs: Annotated[int, between(1, 100_000)]
    steps: Annotated[int, between(0, 10**9)]
    min_steps: Annotated[int, between(0, 10**9)] = 0  # However few videos the epochs have.
    log_every: Count
    checkpoint_every: Count
    checkpoint_minutes: typed.Positive = 15.0
    eval_every: Count
    best_by: str
    max_skipped: Count
    then_evaluate: bool = False
    paper_row: Literal["", "OmniTube", "Baseline"] = ""

    def __post_init__(self) -> None:
        between(1, self.batch_size).apply("config.train.accumulate", self.accumulate)

    def count_steps(self, videos: int) -> int:
        return self.steps or max(-int(-self.epochs * videos // self.batch_size), self.min_steps)


class InferenceConfig(Record):
    videos_per_device: Annotated[int, between(1, 4096)]
    use_ema: bool
    scoring: Literal["product", "sum", "confidence"] = "product"


class Recipe(Record):
    seed: Annotated[int, between(0, 2**31 - 1)]
    init_from: str
    matcher: Literal["host", "device"]
    parallel: ParallelConfig
    data: DataConfig
    augment: AugmentConfig
    model: NetworkConfig
    loss: Callable[..., Any]  # Maps outputs, their batch, a matcher and a gather to the terms.
    optimizer: OptimizerConfig
    train: TrainConfig
    inference: InferenceConfig
    # The names of a user's code, and its keyword arguments, by what it stands in for.
    code: Mapping[str, str] = dataclasses.field(default_factory=dict)
    options: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
