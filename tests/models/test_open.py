"""`:open` from preparing to grounding, with stand-ins for its frozen models."""

import contextlib
import dataclasses
import io
import json
import shutil

import jax
import numpy as np
import pytest

from omnistvg_jax import Grounder, cli, settings, tasks
from omnistvg_jax.core import storage
from omnistvg_jax.core.arrays import stack
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import annotations, weight_files
from omnistvg_jax.media import mp4
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.open import proposals
from omnistvg_jax.models.zero_shot.occurrences import OccurrenceSearch
from omnistvg_jax.networks.structs import Corrections
from omnistvg_jax.ops import matching
from omnistvg_jax.pipelines import sources
from omnistvg_jax.pipelines.synthetic import shapes as generated
from omnistvg_jax.pretrained import detector
from omnistvg_jax.report.history import read_history
from tests import helpers, painted

FIELDS = {"model.width": 16, "model.feedforward": 16, "model.heads": 2, "model.dropout": 0}
FIELDS |= {"data.candidates": 8, "data.buckets": 1, "train.batch_size": 8, "train.steps": 4}
FIELDS |= {"optimizer.learning_rate": 3e-3, "train.eval_every": 2, "train.log_every": 1}
FIELDS |= {"matcher": "device"}  # JAX's compilation cache keeps no program that calls the host.
FIELDS |= {"optimizer.part_rates.actions": 3e-2, "optimizer.part_rates.nouns": 1e-2}


@pytest.fixture(scope="module", autouse=True)
def stand_ins():
    with pytest.MonkeyPatch.context() as patch:
        painted.install(patch)
        yield


def run(*words):
    with contextlib.redirect_stdout(said := io.StringIO()):
        assert cli.main(list(map(str, words))) == 0
    return said.getvalue()


def command(name, source, **fields):
    return name, "--config=omnitube:open", *helpers.flags(**FIELDS | fields, data__source=source)


def task_of(source, **fields):
    fields = {name: str(value) for name, value in (FIELDS | fields).items()}
    config = settings.override(
        settings.load("omnitube:open"), fields | {"data.source": str(source)}
    )
    return tasks.for_config(config)


def with_habits(records):
    """Its labeller calls red "vermilion", and leaves a margin around each object."""
    for record in records.values():
        record["caption"] = record["caption"].replace("red", "vermilion")
        for tube in record["bbox"]:
            tube["bbox"] = (np.array(tube["bbox"]) + [-4, -4, 4, 4]).clip(0, 128).tolist()  # noqa: RUF005


@pytest.fixture(scope="module")
def source(tmp_path_factory, stand_ins):
    generated.generate(folder := tmp_path_factory.mktemp("open"), {"train": 60, "test": 24}, 5)
    for path in folder.glob("annos/*"):
        helpers.edit_json(path, with_habits)
    records = json.loads((folder / "annos/train.json").read_text())
    # Few videos have the new noun, so what is learned of it depends on which are held out.
    held = sorted(records, key=storage.digest)[:12]
    storage.write_json(folder / "annos/val.json", {key: records.pop(key) for key in held})
    storage.write_json(folder / "annos/train.json", records)
    return folder


@pytest.fixture(scope="module")
def trained(source, tmp_path_factory):
    """A short run's workdir, what it printed, and its step 0 as an export."""
    workdir, start = (tmp_path_factory.mktemp(name) for name in ("trained", "start"))
    said = run(*command("train", source, data__labelled="all"), f"--workdir={workdir}")
    run("export", f"--workdir={workdir}", "--checkpoint=0", start)
    return workdir, said, start


def ground_all(source, output, *flags, keys=None):
    """Grounds the test split, or those of its records."""
    records = json.loads((source / "annos/test.json").read_text())
    storage.write_json(
        asked := output.with_stem("asked"), {key: records[key] for key in keys or records}
    )
    files = f"--annotations={asked}", f"--videos={source / 'videos'}", f"--json={output}"
    run("ground", *files, *flags)
    return json.loads(output.read_text())


def scores(workdir, folder="eval"):
    return json.loads((workdir / folder / "metrics.json").read_text())["strict"]["all"]


@pytest.mark.slow
def test_untrained_it_is_the_engine(source, trained, tmp_path):
    start = shutil.copytree(trained[2], tmp_path / "start")
    run("eval", f"--workdir={start}", f"--config.data.source={source}")
    evaluated = json.loads((start / "eval/predictions.json").read_text())
    keys = sorted(evaluated, key=lambda key: len(evaluated[key]["bbox"]))[::3]
    for n, flags in enumerate([["--subject"], ["--threshold=0.99"], []]):
        engine = ground_all(source, tmp_path / f"engine{n}.json", *flags, keys=keys)
        ours = ground_all(source, tmp_path / f"{n}.json", f"--workdir={start}", *flags, keys=keys)
        assert ours == engine
    assert 0 < sum(not record["bbox"] for record in engine.values()) < len(engine) / 2
    assert {key: evaluated[key] for key in keys} == engine


@pytest.mark.slow
def test_untrained_it_has_the_engines_notes_and_occurrences_in_windows_too(
    source, trained, tmp_path, monkeypatch
):
    monkeypatch.setattr(OccurrenceSearch, "relink", lambda *_: False)  # It has no verifier.
    engine, several = Grounder.load(), 0
    model = Grounder.load(trained[2], overrides={"data.max_frames": 4})
    for key, truth in list(annotations.read_annotations(source / "annos/test.json").items())[:3]:
        frames = list(Video.open(source / "videos" / key).frames(range(28)))
        with (path := tmp_path / key).open("wb") as file:
            mp4.write(file, [*frames, *np.zeros_like(frames), *frames[:16]], 8)
        for sentence in truth.caption, f"{truth.caption} near a giraffe":
            results = [one.ground(path, sentence) for one in (engine, model)]
            assert len({str(result).replace(result.notes[0], "") for result in results}) == 1
            several += len(results[0].occurrences) > 1
    assert several


@pytest.mark.slow
def test_it_learns_new_actions_nouns_and_habits_and_needs_the_sentence(source, tmp_path):
    fields = {"data.labelled": "all", "train.steps": 300, "train.eval_every": 100}
    said = run(*command("train", source, **fields), f"--workdir={(workdir := tmp_path / 'run')}")
    before = read_history(workdir)[0]
    assert before["step"] == 0 and "Chose step" in said
    assert f"12 validation records: {before['val/m_vIoU']:.2f} before training" in said
    after = scores(workdir)
    assert f"before training, {after['m_vIoU']:.2f} after" in said.splitlines()[-1]
    run("eval", f"--workdir={workdir}", "--swap-sentences")
    assert after["m_tIoU"] > before["val/m_tIoU"] + 20
    assert scores(workdir, "eval_swapped")["m_vIoU"] < after["m_vIoU"] / 3

    old = ground_all(source, tmp_path / "old.json")
    new = ground_all(source, tmp_path / "new.json", f"--workdir={workdir}")
    stored = json.loads((workdir / "eval/predictions.json").read_text())
    assert [len(new[key]["bbox"]) for key in new] == [len(stored[key]["bbox"]) for key in new]
    tubes = [[tube for record in found.values() for tube in record["bbox"]] for found in (old, new)]
    renamed = [sum("vermilion" in tube["phrase"] for tube in own) for own in tubes]
    assert renamed[0] == 0 and renamed[1] >= 3
    widths = [np.mean([tube["bbox"][0][2] - tube["bbox"][0][0] for tube in own]) for own in tubes]
    assert widths[1] - widths[0] == pytest.approx(8, abs=3)


@pytest.mark.slow
def test_a_run_goes_on_from_step_0_to_the_same_end(source, trained, tmp_path):
    later = shutil.ignore_patterns("[1-9]", "eval*")
    workdir = shutil.copytree(trained[0], tmp_path / "run", ignore=later)
    said = run(*command("train", source, data__labelled="all"), f"--workdir={workdir}")
    assert said.splitlines()[-3:] == trained[1].splitlines()[-3:]
    histories = (read_history(folder) for folder in (workdir, trained[0]))
    assert len({str([(row["step"], row.get("loss")) for row in own]) for own in histories}) == 1


@pytest.mark.slow
def test_an_export_holds_what_was_learned_and_names_the_frozen_models(trained):
    data = json.loads((trained[2] / "config.json").read_text())["data"]
    assert "owlvit" in data["detector"] and "siglip" in data["scorer"]
    assert sum(x.size for x in weight_files.read(trained[2] / "model.safetensors").values()) < 2e4


@pytest.fixture
def subjects(source, tmp_path):
    """Three sentences about each of four videos, which label one tube and no word."""
    train, val = (json.loads((source / f"annos/{n}.json").read_text()) for n in ("train", "val"))
    records = sorted((train | val).items())[:4]
    single = {
        f"{key}{end}": record
        | {"video": key, "caption": record["caption"] + end}
        | {"bbox": [record["bbox"][0] | {"position_id": 0}]}
        for key, record in records
        for end in ("", " near a blue square", " on the left")
    }
    (tmp_path / "annos").mkdir()
    (tmp_path / "annos/train.json").write_text(json.dumps(single))
    (tmp_path / "videos").symlink_to(source / "videos")
    return tmp_path


def test_each_video_is_encoded_once_despite_interruptions_and_new_labels(subjects, monkeypatch):
    encode, calls = proposals.Proposer.encode_video, []

    def interrupt_once(self, video, max_frames):
        if video.path.name == "train-00003.mp4" and "interrupted" not in calls:
            calls.append("interrupted")
            raise KeyboardInterrupt
        calls.append(video.path.name)
        return encode(self, video, max_frames)

    monkeypatch.setattr(proposals.Proposer, "encode_video", interrupt_once)
    helpers.spy(monkeypatch, detector, "Detector", loaded := [])
    prepare = command("prepare", subjects, data__prepared_dir=subjects / "prepared")
    assert cli.main(list(prepare)) != 0
    run(*prepare)
    assert len(calls) == len(set(calls)) == 5
    assert [devices.all for _, devices in loaded] == [jax.devices()] * 2  # Once for each command.

    def correct(records):
        records["train-00000.mp4"]["bbox"][0]["bbox"][0][0] += 1

    helpers.edit_json(subjects / "annos/train.json", correct)
    run(*prepare)
    assert len(calls) == 5 and len(list(subjects.glob("prepared/bostvg*/*/1.0.0"))) == 2


def test_a_subject_alone_teaches_no_absence_and_a_photograph_no_span(subjects):
    for labelled, frames in ("auto", 1), ("all", 8):
        task = task_of(subjects, **{"data.labelled": labelled})
        split = sources.open_split(task.data(), "train")
        task = task.fitted(split)
        summary = next(s for s in split.summaries if "near" in s.caption)
        first = summary.span[0] if frames == 1 else 0
        example = task.read_labelled(split, summary, slice(first, first + frames))
        batch = stack([task.model.example(*example, None, 8, 16)], 1)

        def total(outputs, task=task, batch=batch):
            terms = task.config.loss(outputs, batch, matching.match_on_host, None)
            return sum(terms.values()).sum()

        names = "presence", "choice", "boxes_cxcywh", "inside"
        zeros = Corrections(*(np.zeros_like(getattr(batch.inputs, name)) for name in names))
        slopes = jax.jit(jax.grad(total))(zeros)
        assert split.builder_info["subject"] == (labelled == "auto") and slopes.boxes.any()
        assert slopes.presence.any() == slopes.inside.any() == (labelled == "all")
        if labelled == "auto":
            assert batch.targets.classes[0, 0] == example[0].phrases[0].position > 0
            assert slopes.choice.any()


@pytest.mark.parametrize(("labelled", "is_taught"), [("auto", False), ("all", True)])
def test_a_named_object_with_no_label_is_absent_only_if_the_user_says_so(
    source, tmp_path, labelled, is_taught
):
    def forget(records):
        for key in list(records)[12:]:
            del records[key]
        for record in records.values():
            first = min(tube["position_id"] for tube in record["bbox"])
            record["bbox"] = [tube for tube in record["bbox"] if tube["position_id"] == first]

    helpers.edit_json(shutil.copytree(source, tmp_path / "data") / "annos/train.json", forget)
    task = task_of(tmp_path / "data", **{"data.labelled": labelled})
    task = task.fitted(split := sources.open_train_before_holdout(task.data()))
    examples = (task.read_labelled(split, s, slice(0, s.length)) for s in split.summaries)
    found, labels = next(one for one in examples if 1 in one[0].tube_phrases)
    batch = stack([task.model.example(found, labels, None, 16, 16)], 1)
    names = "presence", "choice", "boxes_cxcywh", "inside"
    zeros = Corrections(*(np.zeros_like(getattr(batch.inputs, name)) for name in names))
    loss = task.config.loss
    slopes = jax.grad(lambda x: loss(x, batch, matching.match_on_host, None)["presence"].sum())
    unlabelled = jax.jit(slopes)(zeros).presence[..., found.phrases[1].position]
    assert (unlabelled.max() > 0.1) == is_taught


def test_only_the_subjects_tubes_count_against_the_candidates_in_subject_mode(subjects):
    def label(positions):
        def change(records):
            record = records["train-00000.mp4"]
            record["caption"] = "red squares pass blue circles"
            record["bbox"] = [record["bbox"][0] | {"position_id": n} for n in positions]

        helpers.edit_json(subjects / "annos/train.json", change)
        return annotations.read_annotations(subjects / "annos/train.json")["train-00000.mp4"]

    fields = {"data.labelled": "subject", "data.candidates": 2, "data.position_base": 0}
    task, annotation = task_of(subjects, **fields), label([1, 4, 4])
    assert not list(task.model.problems(annotation))
    task.fitted(sources.open_train_before_holdout(task.data()))
    [problem] = task.model.problems(label([1, 1, 1, 4]))
    assert "--config.data.candidates=3" in problem.message
    with pytest.raises(UserError, match="candidates=3"):
        task.fitted(sources.open_train_before_holdout(task.data()))


def test_validation_is_held_out_only_where_the_source_has_none(subjects):
    data = task_of(subjects).data()
    assert [len(own.summaries) for own in sources.open_train_and_val(data).values()] == [6, 6]
    shutil.copy(subjects / "annos/train.json", subjects / "annos/val.json")
    assert [len(own.summaries) for own in sources.open_train_and_val(data).values()] == [12, 12]
    assert len(sources.open_split(dataclasses.replace(data, val_fraction=0.2), "val").keys) == 6


def test_a_sentence_that_names_nothing_is_skipped_with_its_reason(subjects, capsys):
    def spoil(records):
        records["train-00001.mp4"]["caption"] = "slowly and quietly"

    helpers.edit_json(subjects / "annos/train.json", spoil)
    split = sources.open_split(task_of(subjects, **{"data.labelled": "all"}).data(), "train")
    assert "names no object" in split.skipped["train-00001.mp4"] and len(split.skipped) == 1
    assert cli.main(list(command("prepare", subjects, data__builder="moments"))) == 1
    assert "has no tubes" in capsys.readouterr().err
