"""Measures whether the engine tells true sentences from false ones, and fits `checks.json`.

    python -m tests.benchmark.whether run DATA tune|report videos|photos OUT.jsonl [--count 60]
    python -m tests.benchmark.whether fit OUT.jsonl... --output checks.json
    python -m tests.benchmark.whether score OUT.jsonl... [--plot FILE.png]

DATA holds `actions`, `real_tubes` and `referring`, which docs/results.md describes. The sentences
about videos are in whether.tsv and are model-labelled. Those about photographs are people's, and
each is made false by exchanging one part. No video or photograph is in both parts of the measure.
"""

import argparse
import collections
import csv
import dataclasses
import json
import pathlib
import random
import re
import tempfile

import numpy as np
from PIL import Image
from scipy import optimize
from scipy.special import expit

from omnistvg_jax import Grounder
from omnistvg_jax.core import limits
from omnistvg_jax.formats import annotations
from omnistvg_jax.language import lexicon, parser, words
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.zero_shot import checks
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS

GARMENTS = "helmet", "scarf", "hat", "dress", "sunglasses", "suit", "skirt", "vest"
COLOURS = "black", "blue", "green", "orange", "purple", "red", "white", "yellow"
NOISE = 0.04  # The assumed share of wrong labels: "a table" is often true of a photograph.
# Most people do these, and most photographs show these, so none makes a sentence false.
USUAL = {"standing", "sitting", "looking", "holding", "facing", "showing"}
USUAL |= {"table", "plate", "head", "hand", "arm", "chair", "building", "tree", "wall", "glass"}
# Model-labelled parts of a first frame that show nobody.
EMPTY_PARTS = {
    "s1_adl10": [(0, 0, 0.38, 1), (0.6, 0, 1, 1)],
    "s1_fall15": [(0, 0, 0.4, 1), (0, 0, 1, 0.22)],
    "s2_adl23": [(0.5, 0, 1, 1), (0, 0.66, 1, 1), (0, 0, 0.3, 1)],
    "s2_fall12": [(0.55, 0, 1, 1), (0.5, 0.2, 0.9, 0.7)],
    "s2_fall13": [(0.72, 0, 1, 1)],
    "s2_fall14": [(0, 0, 0.45, 1), (0.66, 0, 1, 1), (0, 0.66, 1, 1)],
}
FITTED = "object", "colour", "worn", "action"


@dataclasses.dataclass
class Case:
    path: pathlib.Path
    kind: str
    truth: bool
    sentence: str
    frames: range | None = None
    changed: str = ""  # A word of the false part, if the other parts are true.


def video_cases(data, part):
    tubes = {
        split: annotations.read_annotations(data / f"real_tubes/annos/{split}.json")
        for split in ("train", "test")
    }
    with pathlib.Path(__file__).with_suffix(".tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            name = f"{row['video']}.mp4"
            label = tubes["train"].get(name) or tubes["test"].get(name)
            if (name in tubes["train"] or name.startswith(("s1_", "s2_"))) == (part == "tune"):
                path = data / ("real_tubes" if label else "actions") / "videos" / name
                frames = label and range(label.start, label.end)
                yield Case(path, row["kind"], row["truth"] == "true", row["sentence"], frames)


def photo_cases(data, part, count, scratch):
    """Yields `count` pairs of each kind. An object is one that is held or near, or half cut off."""
    split, rng = "train" if part == "tune" else "val", random.Random(0)
    records = list(annotations.read_annotations(data / f"referring/annos/{split}.json").values())
    rng.shuffle(records)
    parsed = [parser.parse_sentence(record.caption, verified=True) for record in records]
    said = collections.defaultdict(str)
    for record in records:
        said[record.video] += f" {record.caption.lower()}"
    actions = [claim for one in parsed for claim in one.claims if is_plain_action(one, claim)]
    subjects = collections.Counter(mention.noun for one in parsed for mention in one.mentions[:1])
    vague = {"", "one", "thing", "piece", "part", "half", "side", *words.COLOURS, *words.CLOTHES}
    nouns = [n for n in subjects if subjects[n] > 3 and n not in vague and not lexicon.is_person(n)]
    done = collections.defaultdict(set)
    for record, sentence in zip(records, parsed, strict=True):
        path, caption = data / "referring/videos" / record.video, record.caption

        def unsaid(choices, record=record):
            rare = [text for text in choices if text.split()[0] not in USUAL]
            return rng.choice([x for x in rare if x.split()[0][:4] not in said[record.video]])

        def wanted(kind, record=record):
            is_wanted = len(done[kind]) < count and record.video not in done[kind]
            done[kind].update([record.video] * is_wanted)
            return is_wanted

        claims = [claim for claim in sentence.claims if not claim.negated and not claim.mention]
        for claim in claims:
            name = sentence.mentions[0].noun
            is_action = claim.kind == "action"
            if not name or (is_action and not is_plain_action(sentence, claim)):
                continue
            if not wanted(claim.kind):
                continue
            true = claim.predicates[0]
            if is_action:
                false = unsaid([other.predicates[0] for other in actions])
            elif words.COLOURS & set(true.split()) and (
                claim.kind == "colour" or rng.random() < 0.6
            ):
                pattern = rf"\b({'|'.join(words.COLOURS)})( and \w+)*\b"
                false = re.sub(pattern, unsaid(COLOURS), true, count=1)
            else:
                false = f"wearing a {unsaid(GARMENTS)}".replace("a sunglasses", "sunglasses")
            form = "a {1} {0}" if claim.kind == "colour" else "a {0} is {1}"
            for truth, text in (True, true), (False, false):
                kind = "action" if is_action else "attribute"
                yield Case(path, kind, truth, form.format(name, text), changed=text.split()[-1])
        things = [m.noun for m in sentence.mentions if m.noun in nouns]
        if things and things[-1] != sentence.mentions[0].noun and wanted("near"):
            yield Case(path, "object", True, f"a {things[-1]}")
            yield Case(path, "object", False, f"a {unsaid(nouns)}")
        elif things and len(caption.split()) < 4 and not claims and wanted("cut"):
            path = cut_in_half(path, record.tubes[0].boxes_xyxy[0], scratch)
            yield Case(path, "object", True, f"a {things[0]}")
            yield Case(path, "object", False, f"a {unsaid(nouns)}")
        elif lexicon.is_person(sentence.mentions[0].noun if sentence.mentions else "") and wanted(
            "person"
        ):
            box = record.tubes[0].boxes_xyxy[0]
            yield Case(darken(cut_in_half(path, box, scratch), scratch), "object", True, "a person")


def is_plain_action(sentence, claim):
    """Keeps a person's action that is short and was typed as a participle, and so is read well."""
    verb, *rest = claim.predicates[0].split()
    is_plain = verb.endswith("ing") and verb in sentence.caption.split() and len(rest) < 6
    is_person = lexicon.is_person(sentence.mentions[claim.mention].noun)
    return claim.kind == "action" and is_plain and is_person


def darken(path, folder):
    """Makes a picture as dim and noisy as a cheap camera's at night."""
    pixels = np.asarray(Image.open(path).convert("RGB"))
    noise = np.random.default_rng(0).normal(0, 4, (*pixels.shape[:2], 1))
    Image.fromarray((0.3 * pixels + noise).clip(0, 255).astype(np.uint8)).save(
        target := folder / f"dark {path.stem}.png"
    )
    return target


def empty_cases(data, part, scratch):
    """Yields the sides of the videos' frames that hold nobody, by day and by night."""
    for path in sorted(data.glob("actions/videos/*")):
        if part == "tune" and path.stem in EMPTY_PARTS:
            [rgb] = Video.open(path).frames([0])
            image = Image.fromarray(rgb)
            for number, xyxy in enumerate(EMPTY_PARTS[path.stem]):
                target = scratch / f"{path.stem} {number}.png"
                image.crop(tuple(xyxy * np.tile(image.size, 2))).save(target)
                for picture in target, darken(target, scratch):
                    yield Case(picture, "object", False, "a person")


def cut_in_half(path, xyxy, folder):
    """Crops a photograph so that half of the box is left, at its edge."""
    image, middle = Image.open(path), (xyxy[0] + xyxy[2]) / 2
    left, right = (0, middle) if middle > image.width / 2 else (middle, image.width)
    image.crop((left, 0, right, image.height)).save(target := folder / path.name, quality=95)
    return target


def run(args):
    engine, last = Grounder.load()._runner.engine, (None, None)
    options = DecodeOptions(threshold=1e-6 if args.part == "tune" else None)
    with tempfile.TemporaryDirectory() as scratch, args.output.open("w") as file:
        photos = photo_cases(args.data, args.part, args.count, pathlib.Path(scratch))
        empty = empty_cases(args.data, args.part, pathlib.Path(scratch))
        cases = video_cases(args.data, args.part) if args.footage == "videos" else [*photos, *empty]
        cases = [case for case in cases if not args.kinds or case.kind in args.kinds]
        for case in sorted(cases, key=lambda case: case.path):
            if last[0] != case.path:
                video = Video.open(case.path)
                part = video.part(case.frames) if case.frames else video
                last = case.path, engine.encode_video(part, limits.FRAMES)
            search = engine.search(last[1], case.sentence, options)
            if not search.verdicts:
                continue
            best = search.verdicts[0]
            row = {name: getattr(case, name) for name in ("kind", "truth", "sentence", "changed")}
            row |= {"footage": args.footage, "file": case.path.name, "chance": best.chance}
            print(json.dumps(row | {"checks": list(map(vars, best.checks))}), file=file, flush=True)


def read(paths):
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def examples(rows):
    """Yields each check whose truth is known. In a false sentence, that is the one claim."""
    for row in rows:
        found = [checks.Check(**check) for check in row["checks"]]
        claims = [check for check in found if check.kind in ("colour", "worn", "action")]
        if row["kind"] == "object":
            yield found[0], row["truth"]
        elif any(check.kind == "relation" and check.logit < 0 for check in found):
            continue
        elif row["kind"] in ("action", "attribute") and (row["truth"] or len(claims) == 1):
            yield from ((check, row["truth"]) for check in claims)


def fit(args):
    """Fits logistic models in which true and false parts have equal weight."""
    found, tables = list(examples(read(args.files))), dict(checks.tables())
    for kind in FITTED:
        names = [name for name in tables[kind] if name != "bias"]
        kinds = (kind, "detected") if kind == "object" else (kind,)
        totals = collections.Counter(truth for check, truth in found if check.kind in kinds)
        rows = [(check.features, truth) for check, truth in found if check.kind == kind]
        if len({truth for _, truth in rows}) < 2:
            continue
        x = np.array([[*(features.get(name, 0) for name in names), 1] for features, _ in rows])
        signs = np.array([1 if truth else -1 for _, truth in rows])
        shares = np.array([totals.total() / 2 / totals[truth] for _, truth in rows])

        def loss(w, x=x, signs=signs, shares=shares):
            return w[:-1] @ w[:-1] / 2 - shares @ np.log(
                NOISE + (1 - 2 * NOISE) * expit(signs * (x @ w))
            )

        bounds = [(None if name == "person" else 0, None) for name in names] + [(None, None)]
        weights = optimize.minimize(loss, np.zeros(x.shape[1]), bounds=bounds).x
        tables[kind] = dict(zip([*names, "bias"], weights.round(3).tolist(), strict=True))
        print(kind, len(rows), tables[kind])
    args.output.write_text(json.dumps({"format_version": 1, "weights": tables}, indent=1) + "\n")


def score(args):
    rows, groups = read(args.files), collections.defaultdict(list)
    for row in rows:
        groups[row["footage"], row["kind"], row["truth"]].append(row["chance"])
    for key, chances in sorted(groups.items()):
        edges = 0, THRESHOLDS.least_chance, THRESHOLDS.sure_chance, 1
        print(*key, "not found, unsure, sure:", np.histogram(chances, edges)[0])
    if args.plot:
        plot(rows, args.plot)


def plot(rows, path):
    """Plots the share of true sentences against the chance, weighting both kinds equally."""
    from matplotlib.figure import Figure

    axes = Figure((4.4, 3.6), layout="constrained").subplots()
    axes.plot([0, 1], [0, 1], ":", color="grey")
    for footage in dict.fromkeys(row["footage"] for row in rows):
        chances, truth = np.array(
            [(r["chance"], r["truth"]) for r in rows if r["footage"] == footage]
        ).T
        weights, bins = np.where(truth, 1 / truth.mean(), 1 / (1 - truth.mean())), chances // 0.2
        points = [
            [np.average(x[bins == n], weights=weights[bins == n]) for x in (chances, truth)]
            for n in np.unique(bins)
        ]
        axes.plot(*np.transpose(points), "o-", label=f"{footage} ({len(truth)} sentences)")
    axes.set(xlabel="the engine's chance", ylabel="share of the sentences that are true")
    axes.legend()
    axes.figure.savefig(path, dpi=110)


def main():
    commands = (top := argparse.ArgumentParser()).add_subparsers(required=True)
    (command := commands.add_parser("run")).set_defaults(run=run)
    command.add_argument("data", type=pathlib.Path)
    command.add_argument("part", choices=("tune", "report"))
    command.add_argument("footage", choices=("videos", "photos"))
    command.add_argument("output", type=pathlib.Path)
    command.add_argument("--count", type=int, default=60)
    command.add_argument("--kinds", nargs="+")
    for function, flag in (fit, "--output"), (score, "--plot"):
        (command := commands.add_parser(function.__name__)).set_defaults(run=function)
        command.add_argument("files", nargs="+", type=pathlib.Path)
        command.add_argument(flag, type=pathlib.Path, required=function is fit)
    (args := top.parse_args()).run(args)


if __name__ == "__main__":
    main()
