"""`:open` with a verifier: it starts as that engine, and learns from absent sentences."""

import dataclasses
import json
import operator

import jax
import numpy as np
import optax
import pytest
from scipy.special import expit, logit

from omnistvg_jax import Grounder, cli
from omnistvg_jax.core import storage
from omnistvg_jax.core.arrays import stack
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import annotations
from omnistvg_jax.media import mp4
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.open.candidates import Candidates
from omnistvg_jax.models.open.config import OpenAssets
from omnistvg_jax.networks.structs import Corrections
from omnistvg_jax.ops import matching
from omnistvg_jax.pipelines import sources
from omnistvg_jax.pipelines.synthetic import scenes, shapes
from omnistvg_jax.report.history import read_history
from tests import helpers, painted
from tests.models.test_open import command, run, task_of

VERIFIED = {"data.verifier": "painted"}
FRAMES, SIDE = 12, 96
ABSENT = {"st_frame": 1, "end_frame": 0, "bbox": []}


@pytest.fixture(scope="module", autouse=True)
def stand_ins():
    with pytest.MonkeyPatch.context() as patch:
        painted.install(patch)
        yield


def paint(path, squares, frames=FRAMES):
    """Each square is a colour, its [frames, 2] corners, and the colour of its middle."""
    video = np.full((frames, SIDE, SIDE, 3), shapes._BACKGROUND, np.uint8)
    for colour, corners, middle in squares:
        for frame, (x, y) in zip(video, corners, strict=True):
            frame[y : y + 24, x : x + 24] = scenes.COLOURS[colour]
            frame[y + 6 : y + 18, x + 6 : x + 18] = middle or scenes.COLOURS[colour]
    with path.open("wb") as file:
        mp4.write(file, video, 8)


@pytest.fixture(scope="module")
def scene(tmp_path_factory, stand_ins):
    """A model, and a video in which a red square darts about, leaves and comes back at rest."""
    xs = [2, 18, 40, 66, 50, 24, 4, 30, 60, 70, 44, 10, 4, 4, 4, 4] + [SIDE] * 32 + [40] * 16
    red, blue = [(x, 8) for x in xs], [(30, 60)] * len(xs)
    path = tmp_path_factory.mktemp("scene") / "scene.mp4"
    paint(path, [("red", red, None), ("blue", blue, (255, 255, 255))], len(xs))
    model = task_of(path.parent, **VERIFIED).model
    return model, model.preprocessor.encode_video(Video.open(path), 100)


def answer(scene, sentence, chance=0.0, *, stored=False, **options):
    """Decodes with no correction but this one to the log odds of the sentence."""
    (model, video), options = scene, DecodeOptions(**options)
    sample = model.preprocessor.build_query(video, sentence, options)
    sample = Candidates.from_bytes(sample.to_bytes()) if stored else sample
    pairs, frames = np.zeros((8, 16)), np.zeros(len(sample))
    zeros = Corrections(pairs, pairs, np.zeros((len(sample), 8, 4)), frames, frames + chance)
    return model.decode(sample, [(slice(0, len(sample)), zeros)], options)


def describe(found):
    def tube(one):
        return one.position_id, one.start, one.score, one.boxes_xyxy.round(2).tolist()

    return found.notes, [
        (one.start, one.end, one.score, one.doubt, one.open_ends, [*map(tube, one.tubes)])
        for one in found.occurrences
    ]


@pytest.mark.parametrize("options", [{}, {"subject": True}, {"threshold": 0.995}, {"threshold": 0}])
def test_uncorrected_it_gives_the_engines_answer(scene, options):
    engine, video = scene[0].preprocessor.engine, scene[1]
    expected = {
        sentence: engine.predict(video, sentence, DecodeOptions(**options))
        for sentence in (
            "a red square",
            "the red square moves",
            "the first time a red square moves",
            "a red square and a blue square",
            "a red square and a green square",
            "three blue squares",
            "the red square whitens",
            "the blue square whitens",
            "the blue square is not holding a cup",
            "the red square spins then jumps",
        )
    }
    for sentence, found in expected.items():
        assert describe(answer(scene, sentence, **options)) == describe(found), sentence
    if not options:
        assert len(expected["a red square"].occurrences) == 2
        assert expected["the red square whitens"].notes[1].startswith('Not found: "whitens"')
        assert expected["the blue square whitens"].tubes


def test_a_correction_overturns_a_verdict_and_the_threshold_applies_to_the_result(scene):
    sentence = "the red square and the blue square blacken"
    model, video = scene
    prior = model.preprocessor.build_query(video, sentence, DecodeOptions()).verdict.logit
    assert prior < -4 and not answer(scene, sentence).tubes

    for stored in (False, True):
        [unsure] = answer(scene, sentence, logit(0.4) - prior, stored=stored).occurrences
        assert (unsure.score, unsure.doubt) == (0.4, "blacken")
        assert [tube.position_id for tube in unsure.tubes] == [2, 6]
    [sure] = answer(scene, sentence, logit(0.95) - prior, threshold=0.9).occurrences
    assert (sure.score, sure.doubt) == (0.95, "")
    refused = answer(scene, sentence, logit(0.4) - prior, threshold=0.5)
    assert not refused.tubes
    assert refused.notes[1:] == ('Not found: "blacken" (a chance of 0.40).',)


def test_a_raised_threshold_does_not_spare_the_sentence_its_checks(scene):
    """The engine asks nothing about an object that it is less sure of than the threshold."""
    sentence = "the red square whitens"
    assert "red" in answer(scene, sentence, threshold=0.99999).notes[1]
    assert not answer(scene, sentence, 12.0, threshold=0.99999).tubes


def test_a_sentence_that_only_the_network_rejects_is_named_whole(scene):
    model, video = scene
    prior = model.preprocessor.build_query(video, "a red square", DecodeOptions()).verdict.logit
    note = f'Not found: "a red square" (a chance of {expit(-3):.2f})'
    refused = answer(scene, "a red square", -3 - prior)
    assert (refused.occurrences, refused.end, refused.notes[1:]) == ((), 0, (f"{note}.",))
    subject = answer(scene, "a red square", -3 - prior, subject=True)
    assert len(subject.occurrences) == 1 and subject.notes[1].endswith("the most like it.")


@pytest.mark.parametrize("has_absent", [False, True])
def test_a_subject_is_refused_in_scoring_only_if_absence_was_taught(scene, has_absent):
    model = dataclasses.replace(scene[0], assets=OpenAssets(has_absent_sentences=has_absent))
    options = DecodeOptions(subject=True)
    sample = model.preprocessor.build_query(scene[1], "the red square whitens", options)
    assert bool(model.decode(sample, [], DecodeOptions()).tubes) != has_absent
    assert model.decode(sample, [], options).tubes


def test_candidates_without_a_verdict_keep_the_first_format(scene):
    model, video = scene
    sample = model.preprocessor.build_query(video, "a red square", DecodeOptions())
    old = dataclasses.replace(sample, verdict=None, close_boxes=None).to_bytes()
    assert not any(name in old for name in (b"verdict", b"close_", b"format_version"))
    assert Candidates.from_bytes(old).verdict is None
    assert Candidates.from_bytes(sample.to_bytes()).verdict == sample.verdict
    with pytest.raises(UserError, match="format version 3"):
        Candidates.from_bytes(sample.to_bytes().replace(b'version": 2', b'version": 3'))


@pytest.fixture(scope="module")
def source(tmp_path_factory, stand_ins):
    """In these labels a square with a white middle glows, and one with a black middle "whitens".

    The verifier is wrong about the black ones: it accepts "glows", and rejects "whitens".
    """
    folder, rng = tmp_path_factory.mktemp("absent"), np.random.default_rng(0)
    (folder / "videos").mkdir()
    (folder / "annos").mkdir()
    for split, count in ("train", 12), ("val", 6):
        records = {}
        for index in range(count):
            colour, name = list(scenes.COLOURS)[index // 2], f"{split}{index}.mp4"
            x, y = rng.integers(4, 68, 2).tolist()
            glows = index % 2
            paint(folder / "videos" / name, [(colour, [(x, y)] * FRAMES, (255 * glows,) * 3)])
            true = helpers.record([[(x, y, x + 24, y + 24)] * FRAMES], video=name)
            true |= {"width": SIDE, "height": SIDE, "img_num": FRAMES, "fps": 8.0}
            true["bbox"][0]["position_id"] = 2
            for verb, is_true in ("glows", glows), ("whitens", not glows):
                record = true | {"caption": f"the {colour} square {verb}"}
                if is_true or verb == "glows":
                    records[f"{name} {verb}"] = record | ({} if is_true else ABSENT)
        storage.write_json(folder / f"annos/{split}.json", records)
    return folder


def test_it_learns_to_say_no_and_to_overturn_a_wrong_no(source):
    task = task_of(source, **VERIFIED)
    train, val = sources.open_train_and_val(task.data()).values()
    model = task.fitted(train).model
    records = [(split, summary) for split in (train, val) for summary in split.summaries]
    read = [task.read_labelled(split, one, slice(0, one.length)) for split, one in records]
    batch = stack([model.example(*pair, None, 3, 4) for pair in read], len(read))
    params, optimizer = model.init(0), optax.adam(optax.linear_schedule(1e-2, 0, 150))
    frozen = {path: x for path, x in params.items() if not path.startswith("chance/")}
    frozen |= model.pretrained()
    params = {path: x for path, x in params.items() if path not in frozen}

    @jax.jit
    def step(params, state):
        def loss(params):
            outputs = model.apply(frozen | params, batch.inputs)
            terms = model.config.loss(outputs, batch, matching.match_on_host, None)
            return terms["chance"][: len(train.summaries)].mean(), outputs

        gradients, outputs = jax.grad(loss, has_aux=True)(params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, outputs

    def errors(outputs):
        found = {}
        for row, (_, summary) in enumerate(records):
            windows = [(slice(0, 3), jax.tree.map(operator.itemgetter(row), outputs))]
            found[summary.key] = model.decode(read[row][0], windows, DecodeOptions())
        scores = task.score(val, found).headline
        return scores["misses"], scores["false_alarms"]

    params, state, untrained = step(params, optimizer.init(params))
    for _ in range(150):
        params, state, trained = step(params, state)
    assert errors(jax.device_get(untrained)) == (50, 100)
    assert errors(jax.device_get(trained)) == (0, 0)


def test_an_absent_sentence_teaches_only_the_chance(source):
    task = task_of(source, **VERIFIED)
    task = task.fitted(train := sources.open_split(task.data(), "train"))
    absent = next(summary for summary in train.summaries if summary.is_absent)
    window = task.sample_window(absent, np.random.default_rng(2))
    batch = stack([task.model.example(*task.read_labelled(train, absent, window), None, 8, 4)], 1)
    names = "presence", "choice", "boxes_cxcywh", "inside", "inside"
    zeros = Corrections(*(np.zeros_like(getattr(batch.inputs, name)) for name in names))
    zeros.chance[0, 3:] = 1e9  # This is padding.

    terms = jax.jit(lambda x: task.config.loss(x, batch, matching.match_on_host, None))(zeros)

    p, q = expit([-4, batch.inputs.chance[0]])
    expected = p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))
    assert window == slice(0, 3) and terms.pop("chance") == pytest.approx(expected, rel=1e-4)
    assert not np.any(list(terms.values()))


@pytest.mark.slow
def test_a_run_validates_on_absent_sentences_and_reports_them(source, tmp_path):
    fields = VERIFIED | {"train.steps": 200, "train.eval_every": 200, "train.log_every": 200}
    fields |= {"optimizer.learning_rate": 1e-2, "optimizer.weight_decay": 0}
    run(*command("train", source, **fields), f"--workdir={tmp_path}")
    before, *_, after = read_history(tmp_path)
    assert (before["val/misses"], before["val/false_alarms"]) == (50, 100)
    assert (after["val/misses"], after["val/false_alarms"]) == (0, 0)

    table = run("eval", f"--workdir={tmp_path}", "--split=val")
    metrics = json.loads((tmp_path / "eval/metrics.json").read_text())
    assert metrics["step"] == 200 and "false_alarms" in table
    assert metrics["strict"]["absent"]["m_vIoU"] == 100
    assert metrics["strict"]["present"]["m_vIoU"] > 85
    predictions = annotations.read_predictions(tmp_path / "eval/predictions.json")
    assert annotations.is_absent(predictions["val0.mp4 glows"])
    assert "<td>absent</td>" in (tmp_path / "eval/report.html").read_text()

    run("export", f"--workdir={tmp_path}", tmp_path / "export")
    grounder = Grounder.load(tmp_path / "export")
    no, yes = (
        grounder.ground(source / f"videos/val{n}.mp4", "the red square glows") for n in (0, 1)
    )
    assert yes.span and not no.span and 'Not found: "the red square glows"' in str(no)


@pytest.mark.parametrize("config", ["omnitube:demo", "omnitube:open"])
def test_a_model_that_cannot_learn_absence_skips_it_with_a_warning(source, config):
    flags = [f"--config={config}", *["--config.data.verifier=none"] * ("open" in config)]
    report = json.loads(run("check", source, "--json", "--no-decode", *flags))
    assert not report["errors"] and len(report["warnings"]) == 9
    assert "Only omnitube:open with a data.verifier" in report["warnings"][0]["message"]
    if "open" in config:  # A third of the records is more than `data.max_skipped`.
        split = sources.open_split(task_of(source, **{"data.verifier": "none"}).data(), "val")
        assert list(split.skipped) == [f"val{n}.mp4 glows" for n in (0, 2, 4)]
        assert len(split.summaries) == 6


def test_absent_records_are_checked_and_held_out_with_their_videos(source, tmp_path, caplog):
    (tmp_path / "videos").symlink_to(source / "videos")
    (tmp_path / "annos").mkdir()
    records = json.loads((source / "annos/train.json").read_text())
    absent = records["train0.mp4 glows"]
    records["part"] = absent | {"segment": [4, 12], "img_num": 8}
    records["late"] = absent | {"segment": [40, 50], "img_num": None}
    records["inverted"] = absent | {"st_frame": 9, "end_frame": 2}
    storage.write_json(tmp_path / "annos/train.json", records)
    task = task_of(tmp_path, **VERIFIED)

    checked = sources.builder_class(data := sources.resolve_position_base(task.data(), "train"))
    result = checked.inspect(data, tmp_path / "annos/train.json", True, task.model.problems)
    assert [key for _, key, _ in result.problems] == ["late", "inverted"]
    assert result.statistics["absent sentences"] == 8

    train, val = sources.open_train_and_val(data).values()
    assert set(train.skipped) == {"late", "inverted"}
    assert {s.video for s in train.summaries}.isdisjoint(s.video for s in val.summaries)
    only_absent = train.subset(s for s in train.summaries if s.is_absent)
    assert len(only_absent.summaries) + sum(s.is_absent for s in val.summaries) == 7
    with pytest.raises(UserError, match="say no to everything"):
        task.fitted(only_absent)


def test_it_warns_if_validation_cannot_see_false_alarms(source, tmp_path, capsys):
    (tmp_path / "videos").symlink_to(source / "videos")
    (tmp_path / "annos").mkdir()
    for split, key in ("train", "train0.mp4 glows"), ("val", "val1.mp4 glows"):
        record = json.loads((source / f"annos/{split}.json").read_text())[key]
        storage.write_json(tmp_path / f"annos/{split}.json", {key: record})
    assert cli.main([*command("train", tmp_path, **VERIFIED), f"--workdir={tmp_path / 'run'}"]) == 1
    said = capsys.readouterr().err
    assert "cannot see false alarms" in said and "say no to everything" in said
