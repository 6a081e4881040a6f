"""The hand-set thresholds of the zero-shot engine."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Thresholds:
    """Those for tracking, visibility and actions were tuned on the training clips.

    A phrase's peak score is the mean of its best detection scores in `boxes_per_track` frames.
    Distances are fractions of the frame, except that tracking and motion use the object's size.
    `weights.json` was fitted with these values, and `:open` caches candidates made with them. After
    a change, run `omnistvg refit` and raise `FORMAT_VERSION` in `models/open/candidate_cache.py`.
    """

    # Frames.
    stored_frame_size: int = 1280  # The longest side, in pixels, of the frames kept for cropping.
    camera_frame_size: int = 128  # The side, in pixels, at which camera motion is measured.
    crop_margin: float = 0.05  # The fraction of a box's size that its crop adds on each side.

    # Detection.
    start_score: float = 0.35  # The fraction of the peak score that starts a track.
    subject_start_score: float = 0.1  # The same in subject mode, where weak tracks compete too.
    continue_score: float = 0.3  # The fraction of the start score that continues a track.
    person_penalty: float = 1.0  # Taken from the logit of "person", a fallback in subject mode.
    max_detections: int = 100  # Per frame and phrase, before non-maximum suppression.
    nms_iou: float = 0.4  # The IoU above which the weaker of two detections is suppressed.
    boxes_per_track: int = 3  # The boxes of a track that are cropped and classified.

    # Tracking. The cost of a link is the distance from the predicted centre, plus four terms.
    size_cost: float = 0.8  # The weight of the change in log width and log height.
    appearance_cost: float = 4.0  # The weight of the cosine distance between patch embeddings.
    low_score_cost: float = 0.3  # The weight of the log of `confident_score` over the score.
    gap_cost: float = 0.2  # The weight of the seconds since the track's last detection.
    confident_score: float = 3.0  # The multiple of the start score that has no low-score cost.
    new_track_reach: float = 1.5  # Divides the distance while a track has no velocity yet.
    max_link_cost: float = 2.0  # A link must cost less than this.
    max_gap_seconds: float = 2.0  # The time for which an occluded track can be continued.

    # The close look. Distances are in the object's widths or heights.
    max_error: float = 0.15  # The likely error of an interpolated box that asks for another frame.
    max_passing: float = 0.5  # The same for the distance that two objects move past each other...
    passing_reach: float = 2.5  # ...if the gaps between them are within this many such distances.
    rival_score: float = 0.5  # The fraction of a chosen track's score from which another counts.
    max_area_ratio: float = 4.0  # Boxes whose areas differ more are not mistaken for each other.
    closest_seconds: float = 0.1  # Frames that are this close get no frame between them.
    motion_budget: float = 0.5  # The extra frames for fast motion, for each sampled frame.
    passing_budget: float = 1.0  # The same for objects that pass each other...
    spare_frames: int = 12  # ...and how many more those may have.

    # Linking in the close look.
    colour_cost: float = 2.0  # The weight of the distance between colour histograms.
    turn_cost: float = 0.5  # Added to the distance from where an object was, or its occluder is.
    newcomer_cost: float = 0.5  # Divided by a track's length, so that older tracks choose first.
    max_close_link_cost: float = 3.0
    velocity_seconds: float = 0.2  # The time over which a velocity is averaged.
    clear_iou: float = 0.05  # A detection that overlaps another object by more may show both.
    hidden_rate: float = 0.3  # How much such a detection counts for the velocity.
    max_overlap_seconds: float = 5.0  # After this long, such detections count in full again.
    close_start_score: float = 0.5  # A track starts at this score, and counts if it ever reaches 1.
    hidden_start_score: float = 2.0  # The score that starts a track on top of another object.

    # Selection.
    presence: float = 0.5  # The default probability below which an object is not found.
    detector_only_score: float = 0.12  # With no scorer, the score that means a probability of 0.5.
    shortlist_size: int = 4  # The tracks that are cropped in an image; a video adds one a second.
    logit_margin: float = 1.5  # How much worse than the best a track may fit the description.
    min_track_score: float = 0.3  # With no stated count, the relative score needed per frame...
    min_track_frames: int = 10  # ...on average over this many frames, or over a shorter span.

    # Position in the frame ("the second from the left") and relations ("next to the bench").
    probability_floor: float = 0.05  # Added before a log, so that no one feature vetoes a track.
    # For ordinals: the fraction of a frame's best score at which a box has probability 0.5 of
    # being an object that has to be counted.
    ranked_score: float = 0.3
    ranked_sharpness: float = 3.0  # The slope of that sigmoid, in the log of the score.
    rank_temperature: float = 0.02  # The scale of the sigmoid that orders two positions.
    same_object_iou: float = 0.7  # The IoU from which two boxes are taken for one object.
    near_distance: float = 0.2  # The distance over which "near" decays by a factor of e.
    side_distance: float = 0.6  # The same for "left of", "above" and the other sides.
    side_temperature: float = 0.03  # The scale of the sigmoid that tells one side from the other.

    # Motion. Each of the first four gives a probability of 0.5.
    moving_speed: float = 0.15  # Per second. Below it, motion is more likely the detector's jitter.
    fast_speed: float = 1.0  # Per second, for "fast".
    turn_degrees: float = 40.0  # The change of direction, for "turns".
    heading_fraction: float = 0.3  # The fraction of the displacement along the stated heading.
    heading_distance: float = 0.5  # Added to the displacement, so that a small one has no heading.
    motion_sharpness: float = 6.0  # The slope of the sigmoids for turning and heading.

    # Spans.
    visible_score: float = 0.25  # The fraction of the peak score at which an object is in view.
    visibility_range: tuple[float, float] = (0.3, 2.0)  # Bounds on score / that threshold.
    smoothing_seconds: float = 0.5  # The sigma of the Gaussian that smooths the action logits.
    background_quantile: float = 0.25  # The quantile of the action logits that is the background.
    action_contrast: float = 1.0  # In logits. A lower peak over the background is taken for noise.
    pause_seconds: float = 1.5  # A pause of this length always separates two occurrences.

    # Spans with a verifier. The first four were chosen by `tests/benchmark/span_rules.py`.
    subject_weight: float = 0.5  # The part of the subject's own logit that a curve leaves out.
    smoothing_fraction: float = 0.05  # The smoothing's sigma, as a fraction of the neighbourhood.
    event_level: float = 0.2  # The fraction of a peak's height above which a frame is in its span.
    event_pause_seconds: float = 3.0  # This long below that level separates two occurrences.
    neighbourhood_seconds: float = 30.0  # How far from its peak a span may reach.
    event_seconds: float = 10.0  # Three in four events of Charades-STA are no longer than this.
    faint_score: float = 0.1  # The fraction of the peak score at which a seen object stays in view.
    missed_seconds: float = 3.0  # For this long, an object may be missed without ending a span.
    continued_iou: float = 0.3  # A faint box that overlaps a track's last one this much adds to it.

    # Verification.
    least_chance: float = 0.25  # The default chance below which a sentence is not found.
    sure_chance: float = 0.6  # Below this, an answer is marked as unsure.
    sure_detection_logit: float = 2.5  # Above this, the verifier is not asked about an object.
    clear_logit: float = 1.5  # An answer with these log odds needs no further frame.
    clear_answer: float = 0.3  # The verifier's own log odds at which it clearly says yes.
    part_overlap: float = 0.7  # A box with this share inside another may be a part of that object.
    questioned_frames: int = 3  # The most for an action. An attribute gets one less.
    questioned_tracks: int = 3  # The most that are tried for each object, the likeliest first.
    claims_weight: float = 1.0  # That of a track's log chance of fitting the claims, in its rank.
    context_scale: float = 2.0  # The side of an object's surroundings, in its longer side.
    action_scale: float = 1.15  # The same for the view in which an action is checked.
    touching_share: float = 0.2  # Two boxes touch if this much of one lies in the other.
    near_gap: float = 0.75  # Boxes are near with a gap of this many times their size, not twice it.
    member_margin: float = 1.5  # How far a doubtful member's logit may be below the best member's.
    brevity_cost: float = 0.2  # The part of its chance that an occurrence of one frame loses.


THRESHOLDS = Thresholds()
