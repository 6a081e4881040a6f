"""From each command's flags to the library and back."""

import argparse
import json
import pathlib
import sys
from typing import Any

from etils import epy

from omnistvg_jax.core.errors import UserError

with epy.lazy_imports():  # Each command waits only for the libraries that it uses.
    from omnistvg_jax import settings, tasks
    from omnistvg_jax.benchmark import planning, steps
    from omnistvg_jax.cli import app, doctor, ground, process, search
    from omnistvg_jax.core import hosts, outputs, storage
    from omnistvg_jax.formats import annotations
    from omnistvg_jax.formats import workdir as workdirs
    from omnistvg_jax.media import images
    from omnistvg_jax.models import registry
    from omnistvg_jax.pipelines import convert, features, sources
    from omnistvg_jax.pipelines.checks import scoring
    from omnistvg_jax.pipelines.synthetic import shapes
    from omnistvg_jax.report import check, comparison, run_scores, sheet
    from omnistvg_jax.report import sweep as sweeps
    from omnistvg_jax.tasks import published
    from omnistvg_jax.training import evaluation, exporting, reports, run, sweep


def _config(args: argparse.Namespace) -> Any:
    """`train` checks the fields itself, since a run goes on with whatever it began with."""
    config = settings.override(settings.load(args.config), args.overrides)
    if args.command != "train":
        registry.check_fields(config)
    return config


def _show(args: argparse.Namespace, content: Any, text: str) -> None:
    print(json.dumps(content, indent=2) if args.json else text)


def run_ground(args: argparse.Namespace) -> None:
    (ground.every_record if args.annotations else ground.one_video)(args)


def run_search(args: argparse.Namespace) -> None:
    search.run(args)


def run_refit(args: argparse.Namespace) -> None:
    ground.refit(args)


def run_app(args: argparse.Namespace) -> None:
    app.run(args)


def run_doctor(args: argparse.Namespace) -> None:
    doctor.run(args)


def run_train(args: argparse.Namespace) -> None:
    process.start(args)
    config, (location, _, variant) = _config(args), args.config.partition(":")
    name = "_".join(filter(None, [pathlib.Path(location).stem, variant]))
    with hosts.synchronized():
        workdir = workdirs.Workdir(storage.to_path(args.workdir or f"runs/{name}"))
    process.keep_compilations_in(workdir.path)
    command = run.TrainOptions(args.wandb, args.accept_changes, args.words)
    task = run.train(config, workdir, command)
    tested = evaluation.after_training(workdir, task, config)
    said = (
        tested.message if tested else f"Done. To score it: omnistvg eval --workdir={workdir.path}"
    )
    gains = evaluation.describe_improvement(workdir, task, tested)
    if hosts.is_first():
        print(said, *gains, sep="\n", flush=True)
    if tested and (beside := evaluation.evaluate_as_published(workdir, task)):
        print("", beside, sep="\n")


def run_eval(args: argparse.Namespace) -> None:
    process.start(args)
    with hosts.synchronized():
        workdir = workdirs.Workdir.open(args.workdir)
        workdir.copy_between_hosts()
        config = workdir.read_config(args.overrides, trust_code=args.trust_code)
        task = tasks.for_config(config, workdir.read_assets())
        task = published.PublishedTask(task.model) if args.as_published else task
    asked = args.split, args.checkpoint, args.swap_sentences, args.long_videos
    job = evaluation.EvaluationJob(workdir, task, *asked, with_trained=args.with_trained_videos)
    if said := job.run().message:
        print(said)


def run_report(args: argparse.Namespace) -> None:
    process.without_accelerators()
    workdir = workdirs.Workdir(storage.to_path(args.workdir))
    place = reports.evaluation_folder(workdir, args.swap_sentences, args.as_published)
    page = reports.rebuild(workdir, args.overrides, place, args.show, args.trust_code)
    print(f"Report: {page}")


def run_compare(args: argparse.Namespace) -> None:
    runs = [run_scores.read(name, args.annotations, args.protocol) for name in args.runs]
    rows = comparison.rows(runs)
    print(comparison.table(rows, args.format))
    beside = sys.stdout if args.format in ("text", "markdown") else sys.stderr
    print(comparison.notes(rows, args.changed, args.format), file=beside)


def run_export(args: argparse.Namespace) -> None:
    if args.config:
        exporting.export_pretrained(_config(args), args.folder)
        print(f"Wrote the pretrained weights to {args.folder}.")
        return
    step = exporting.export_run(
        args.workdir, args.folder, args.checkpoint, args.overrides, args.trust_code
    )
    print(f"Wrote the weights of step {step} to {args.folder}.")


def run_sweep(args: argparse.Namespace) -> None:
    def fields(texts: list[str]) -> dict[str, str]:
        if wrong := [text for text in texts if "=" not in text]:
            raise UserError(f"--case takes a name and then FIELD=VALUE pairs, not {wrong[0]!r}.")
        return dict(text.removeprefix("config.").split("=", 1) for text in texts)

    axes = [[(name, fields(texts)) for name, *texts in args.case]] if args.case else []
    for field, *values in args.vary:
        if not values:
            raise UserError(f"--vary {field} needs values, as in --vary train.batch_size 8 16 32.")
        axes.append([(f"{field}={value}", fields([f"{field}={value}"])) for value in values])
    process.start(args)
    with hosts.synchronized():
        folder = storage.to_path(args.workdir)
        configs = sweep.plan(args.config, args.overrides, axes, args.seeds)
    process.keep_compilations_in(folder)
    runs = sweep.run(configs, folder, args.points, args.wandb)
    if hosts.is_first():
        print(sweeps.table(runs), f"\nTable: {folder / 'sweep.csv'}\nPlot: {folder / 'sweep.png'}")


def run_plan(args: argparse.Namespace) -> None:
    process.without_accelerators()
    model, automatic = tasks.for_config(config := _config(args)).model, settings.auto_fields(config)
    if args.tpu:
        plan = planning.plan_tpu(model, args.tpu, args.frames, automatic)
    else:
        plan, program = planning.plan_gpu(model, args.gpu, args.frames, automatic)
        if args.dump:
            outputs.write(args.dump, program.encode())
    _show(args, plan, planning.format_plan(plan))


def run_bench(args: argparse.Namespace) -> None:
    process.reuse_memory()
    if args.pipeline:
        from omnistvg_jax.benchmark import pipeline

        results = pipeline.measure(tasks.for_config(_config(args)))
    else:
        model = tasks.for_config(_config(args)).model
        benchmark = steps.StepBenchmark(model, frames=args.frames, videos_per_device=args.batch)
        results = benchmark.measure(args.repeats, by_part=args.parts, trace=args.trace)
    _show(args, results, steps.format_results(results))


def run_check(args: argparse.Namespace) -> None:
    args.config = args.config or check.config_for(args.folder)
    args.overrides = {"data.source": str(args.folder)} | args.overrides
    task = tasks.for_config(_config(args))
    if args.sheet:
        images.check_outputs([args.sheet], check.inputs(task))
    report, usable = check.check(task, decode=not args.no_decode)
    _show(args, report, check.text(report))
    if args.sheet:
        sheet.write(args.sheet, usable)
    if report["errors"]:
        raise UserError(f"{args.folder} has {len(report['errors'])} errors.")


def run_convert(args: argparse.Namespace) -> None:
    for split, count in convert.convert(
        args.sentences, args.folder, args.videos, args.tracks
    ).items():
        print(f"Wrote {count} records to {args.folder / 'annos' / split}.json.")


def run_prepare(args: argparse.Namespace) -> None:
    data = (task := tasks.for_config(_config(args))).data()
    sources.download(data)
    if not (present := (builder := sources.builder_class(data)).split_names(data)):
        builder.locate(data, "train")  # It says how to get the data.
    for name in (names := [args.split] if args.split else present):
        if name in ("train", "val"):  # Training sees them thinned.
            sources.open_split(data, name)
        if name not in ("train", "val") or args.long_videos:
            task.open(name, args.long_videos or task.LONG_VIDEOS)
    if "test" in names and published.has_paper_scores(task):
        sources.open_split(published.PublishedTask(task.model).data(), "test")


def run_features(args: argparse.Namespace) -> None:
    process.start(args)
    count = features.extract(args.videos, args.output, args.model, args.clip_seconds)
    print(f"{args.output} holds the features of {count} videos.")


def run_score(args: argparse.Namespace) -> None:
    _show(args, *scoring.score_files(args.annotations, args.predictions, args.protocol))


def run_generate(args: argparse.Namespace) -> None:
    annotations.check_no_dataset_or_model(args.folder)
    shapes.generate(args.folder, dict.fromkeys(("train", "test"), args.videos), args.seed)
    print(f"Wrote {args.videos} training and {args.videos} test videos to {args.folder}.")
