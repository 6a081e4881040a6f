"""OmniTube's authors' test procedure, in which the labels choose the tubes."""

import dataclasses

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import Data
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.models.base import Model
from omnistvg_jax.models.omnitube.model import OmniTubeModel
from omnistvg_jax.models.omnitube.published import AsPublished, LabelledClip
from omnistvg_jax.pipelines.records import TubeSummary
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.tasks.tubes import TubeTask


class PublishedTask(TubeTask):
    def __init__(self, model: Model) -> None:
        if type(model) is not OmniTubeModel:
            raise UserError(
                "--as-published is for the paper's OmniTube. RGTR's usual scores are the official "
                "ones, and no other model has this procedure."
            )
        super().__init__(AsPublished(model.config, model.assets))
        data = model.config.data
        self._data = dataclasses.replace(data, fps=2 * data.fps, max_frames=2 * data.max_frames)

    def data(self, long_videos: str = "thin") -> Data:
        if long_videos != "thin":
            raise UserError("--as-published thins long videos, as the authors do.")
        return self._data

    def question(self, split: Split, summary: TubeSummary) -> LabelledClip:
        clip, labels = self.labelled(split, summary, slice(0, summary.length))
        return LabelledClip(**vars(clip), labels=labels)

    def truths(self, split: Split) -> dict[str, Grounding]:
        """Unusable records are left out, and do not score zero."""
        known = super().truths(split).items()
        return {key: truth for key, truth in known if key not in split.skipped and truth.num_frames}
