"""`omnistvg score`."""

import argparse
import json
import logging
from collections.abc import Mapping

from omnistvg_jax import annotations, queries
from omnistvg_jax.errors import UserError
from omnistvg_jax.metrics import moments, tubes

_log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    (_score_moments if queries.is_json_lines(args.predictions) else _score_tubes)(args)


def _score_moments(args: argparse.Namespace) -> None:
    truths = queries.read_queries(args.annotations)
    predictions = queries.read_answers(args.predictions)
    _compare_keys(truths, predictions, "queries")
    if not (scores := moments.score(truths, predictions)):
        raise UserError(f"{args.annotations} has no 'relevant_windows' to score against.")
    print(json.dumps(scores, indent=2) if args.json else moments.format_table(scores))


def _compare_keys(truths: Mapping[str, object], guesses: Mapping[str, object], kind: str) -> None:
    if missing := sorted(truths.keys() - guesses.keys()):
        _log.warning(
            "%d %s have no prediction and score zero, first %r.", len(missing), kind, missing[0]
        )
    if spare := sorted(guesses.keys() - truths.keys()):
        _log.warning(
            "%d predictions are of %s not annotated, first %r.", len(spare), kind, spare[0]
        )


def _score_tubes(args: argparse.Namespace) -> None:
    truths = annotations.read_groundings(args.annotations)
    predictions = annotations.read_groundings(args.predictions)
    if not truths:
        raise UserError(f"{args.annotations} holds no video.")
    _compare_keys(truths, predictions, "videos")
    if any(prediction.used_labels for prediction in predictions.values()):
        _log.warning("These predictions used the labels to choose their tubes (--as-published).")
    scores = tubes.score(truths, predictions, args.protocol)
    print(
        json.dumps(scores, indent=2) if args.json else tubes.format_table({args.protocol: scores})
    )
