"""The TFDS builder for TACoS."""

from omnistvg_jax.datasets.moments import Moments

from omnistvg_jax.core.recipe import FeatureDataConfig


class Tacos(Moments):
    HOW_TO_GET_IT = (
        "Get the annotations and features from https://github.com/line/lighthouse, and pass "
        "--config.data.source=ANNOTATIONS --config.data.features=FEATURES."
    )

    @classmethod
    def file_names(cls, data: FeatureDataConfig) -> dict[str, tuple[str, ...]]:
        return {
            split: (f"tacos_{split}_release.jsonl", f"{split}.jsonl", f"{split}.json")
            for split in ("train", "val", "test")
        }
