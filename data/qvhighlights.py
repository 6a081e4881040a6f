"""The TFDS builder for QVHighlights."""

from omnistvg_jax.datasets.moments import Moments

from omnistvg_jax.core.recipe import FeatureDataConfig


class Qvhighlights(Moments):
    HOW_TO_GET_IT = (
        "Get the annotations and features from https://github.com/jayleicn/moment_detr, and pass "
        "--config.data.source=ANNOTATIONS --config.data.features=FEATURES. Or try "
        "--config=rgtr:demo, which needs no data."
    )

    @classmethod
    def file_names(cls, data: FeatureDataConfig) -> dict[str, tuple[str, ...]]:
        return {
            "train": ("highlight_train_release.jsonl",),
            "val": ("highlight_val_release.jsonl",),
            "test": ("highlight_test_with_gt.jsonl", "highlight_test_release.jsonl"),
        }
