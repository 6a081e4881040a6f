"""The TFDS builder for Charades-STA and its Len, Mom and CD splits."""

from omnistvg_jax.datasets.moments import Moments

from omnistvg_jax.core.recipe import FeatureDataConfig


class CharadesSta(Moments):
    HOW_TO_GET_IT = (
        "Get the annotations and features from https://github.com/line/lighthouse, and pass "
        "--config.data.source=ANNOTATIONS --config.data.features=FEATURES. The Len, Mom and CD "
        "splits need --config.data.resplit=len, mom or cd."
    )

    @classmethod
    def file_names(cls, data: FeatureDataConfig) -> dict[str, tuple[str, ...]]:
        if data.resplit == "cd":
            stems = {"train": "train", "val": "val", "test": "test_ood", "test_iid": "test_iid"}
            return {
                split: (f"charades_{stem}.json", f"charades_{stem}_momentdiff.jsonl")
                for split, stem in stems.items()
            }
        if data.resplit:
            return {split: (f"{split}_{data.resplit}_80.jsonl",) for split in ("train", "test")}
        return {
            split: (f"charades_{split}_release.jsonl", f"charades_sta_{split}.txt")
            for split in ("train", "test")
        }
