"""The TFDS builder for the second version of HC-STVG, whose test labels are not public."""

from omnistvg_jax.datasets.hcstvg1 import Hcstvg1

from omnistvg_jax.core.recipe import VideoDataConfig


class Hcstvg2(Hcstvg1):
    @classmethod
    def file_names(cls, data: VideoDataConfig) -> dict[str, tuple[str, ...]]:
        """Papers report scores on the file called val, so it is the test split here."""
        stems = {"train": "train", "test": "val"}
        return {split: (f"{stem}_v2.json", f"{stem}v2.json") for split, stem in stems.items()}
