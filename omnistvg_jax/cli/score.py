"""`omnistvg score`."""

import argparse
import json
import logging

from omnistvg_jax import annotations
from omnistvg_jax.errors import UserError
from omnistvg_jax.metrics import tubes

_log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    truths = annotations.read_groundings(args.annotations)
    predictions = annotations.read_groundings(args.predictions)
    if not truths:
        raise UserError(f"{args.annotations} holds no video.")
    if missing := sorted(truths.keys() - predictions.keys()):
        _log.warning(
            "%d videos have no prediction and score zero, first %r.", len(missing), missing[0]
        )
    if spare := sorted(predictions.keys() - truths.keys()):
        _log.warning("%d predictions are of videos not annotated, first %r.", len(spare), spare[0])
    if any(prediction.used_labels for prediction in predictions.values()):
        _log.warning("These predictions used the labels to choose their tubes (--as-published).")
    scores = tubes.score(truths, predictions, args.protocol)
    print(
        json.dumps(scores, indent=2) if args.json else tubes.format_table({args.protocol: scores})
    )
