"""The zero-shot engine, which grounds a sentence with two frozen models and needs no training.

The detector is OWL-ViT and the scorer is SigLIP 2. `engine.py` runs these steps:

1. `video_features.py` runs the detector on a few frames a second.
   A timestep is the index of such a frame.
2. `detection.py` scores the detector's patches for each phrase, and `tracking.py` links them.
3. `spans.py` finds when the objects are in view and when the action happens.
4. `selection.py` picks each phrase's tracks, by a linear model over `track_features.py`.
5. `timeline.py` interpolates the tracks into tubes, which have a box in every frame.

The fitted weights are in `weights.json`, and the hand-set ones in `thresholds.py`.
"""
