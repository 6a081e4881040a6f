"""`omnistvg score`."""

import argparse
import json
import logging

from omnistvg_jax import annotations, queries
from omnistvg_jax.checks import scoring
from omnistvg_jax.errors import UserError
from omnistvg_jax.metrics import moments, tubes

_log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    (_score_moments if queries.is_json_lines(args.predictions) else _score_tubes)(args)


def _score_moments(args: argparse.Namespace) -> None:
    truths = queries.read_queries(args.annotations)
    predictions = queries.read_answers(args.predictions)
    for warning in scoring.warnings(truths, predictions, scoring.of_moments, "queries"):
        _log.warning("%s", warning)
    if not (scores := moments.score(truths, predictions)):
        raise UserError(f"{args.annotations} has no 'relevant_windows' to score against.")
    print(json.dumps(scores, indent=2) if args.json else moments.format_table(scores))


def _score_tubes(args: argparse.Namespace) -> None:
    truths = annotations.read_groundings(args.annotations)
    predictions = annotations.read_groundings(args.predictions)
    if not truths:
        raise UserError(f"{args.annotations} holds no video.")
    for warning in scoring.warnings(truths, predictions, scoring.of_tubes, "videos"):
        _log.warning("%s", warning)
    if any(prediction.used_labels for prediction in predictions.values()):
        _log.warning("These predictions used the labels to choose their tubes (--as-published).")
    scores = tubes.score(truths, predictions, args.protocol)
    print(
        json.dumps(scores, indent=2) if args.json else tubes.format_table({args.protocol: scores})
    )
