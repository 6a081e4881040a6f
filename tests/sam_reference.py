"""Runs SAM 2.1 from first-frame boxes, in transformers or in this package, without refinement."""

import numpy as np

from omnistvg_jax.core import hub_files
from omnistvg_jax.pretrained import segmenter


def at_side(config, side):
    """Sets the size of the square in every place where transformers' config has it."""
    config.image_size = config.prompt_encoder_config.image_size = side
    config.memory_attention_rope_feat_sizes = [side // 16] * 2
    config.vision_config.backbone_feature_sizes = [[side // stride] * 2 for stride in (4, 8, 16)]
    return config


class Theirs:
    def __init__(self, source, side, device="cpu", dtype="float32"):
        import torch
        import transformers

        folder, self._dtype = hub_files.folder(source, "model.safetensors"), getattr(torch, dtype)
        config = at_side(transformers.Sam2VideoConfig.from_pretrained(folder), side)
        model = transformers.Sam2VideoModel.from_pretrained(folder, config=config)
        self._model, size = model.to(device, self._dtype), {"height": side, "width": side}
        self._processor = transformers.Sam2VideoProcessor(
            transformers.Sam2ImageProcessor(size=size),
            transformers.Sam2VideoVideoProcessor(size=size),
        )

    def follow(self, frames, places):
        """Yields each frame's logits, [objects, side / 4, side / 4]. `places` are in pixels."""
        import torch

        processor, device = self._processor, self._model.device
        session = processor.init_video_session(inference_device=device, dtype=self._dtype)
        for index, rgb in enumerate(frames):
            if index == 0:
                prompt = {"input_boxes": [places]}
                if len(places[0]) == 2:
                    labels = [[[1]] * len(places)]
                    prompt = {"input_points": [[[p] for p in places]], "input_labels": labels}
                ids = list(range(len(places)))
                processor.add_inputs_to_inference_session(
                    session, 0, ids, original_size=rgb.shape[:2], **prompt
                )
            pixels = processor(
                images=np.array(rgb), device=device, return_tensors="pt"
            ).pixel_values
            with torch.inference_mode():
                masks = self._model(session, frame=pixels[0].to(self._dtype)).pred_masks
            yield masks[:, 0].float().cpu().numpy()


class Ours:
    def __init__(self, source, side):
        self._model = segmenter.Segmenter(source, side)

    def follow(self, frames, places):
        model, steps = self._model, None
        for rgb in frames:
            features = model.encode(model.resize(rgb))
            if steps:
                steps = list(model.track(features, [bank for _, bank in steps]))
            else:
                size = np.tile(rgb.shape[1::-1], len(places[0]) // 2)
                steps = [model.prompt(features, place / size) for place in np.array(places)]
            yield np.stack([decoded.logits for decoded, _ in steps])
