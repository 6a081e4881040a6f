"""One function for each command, which passes its flags to the library and prints the result."""

import argparse
import json
import os
import pathlib
import sys
import tempfile
import textwrap
import threading
import urllib.parse
from typing import Any

from etils import epy

from omnistvg_jax.core.errors import UserError

with epy.lazy_imports():  # Each command imports only the libraries that it uses.
    from omnistvg_jax import settings, tasks
    from omnistvg_jax.app import server, sessions, views
    from omnistvg_jax.benchmark import (
        doctor,
        pipeline,
        planning,
        steps,
        throughput,
        throughput_report,
    )
    from omnistvg_jax.cli import ground, process, review, search
    from omnistvg_jax.core import hosts, outputs, storage
    from omnistvg_jax.formats import annotations
    from omnistvg_jax.formats import workdir as workdirs
    from omnistvg_jax.media import images
    from omnistvg_jax.models import registry
    from omnistvg_jax.pipelines import convert, features, sources
    from omnistvg_jax.pipelines.checks import scoring
    from omnistvg_jax.pipelines.synthetic import shapes
    from omnistvg_jax.report import check, comparison, paper_table, run_scores, sheet
    from omnistvg_jax.report import scaling as scaling_report
    from omnistvg_jax.report import sweep as sweep_report
    from omnistvg_jax.tasks import published
    from omnistvg_jax.training import (
        evaluation,
        exporting,
        inspection,
        replay,
        reports,
        reproduce,
        run,
        scaling,
        sweep,
    )


def _load_config(args: argparse.Namespace) -> Any:
    config = settings.override(settings.load(args.config), args.overrides)
    if args.command != "train":  # `train` checks later, once it has read a resumed run's config.
        registry.check_fields(config)
    return config


def _workdir_path(args: argparse.Namespace, suffix: str) -> Any:
    location, _, variant = args.config.partition(":")
    name = "_".join(filter(None, [pathlib.Path(location).stem, variant, suffix]))
    return storage.to_path(args.workdir or f"runs/{name}")


def _case_overrides(*pairs: str) -> dict[str, str]:
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise UserError(f"--case takes a name and then FIELD=VALUE pairs, not {bad[0]!r}.")
    return dict(pair.removeprefix("config.").split("=", 1) for pair in pairs)


def _case_axes(args: argparse.Namespace) -> list[Any]:
    return [[(name, _case_overrides(*pairs)) for name, *pairs in args.case]] if args.case else []


def _print_result(args: argparse.Namespace, content: Any, text: str) -> None:
    print(json.dumps(content, indent=2) if args.json else text)


def run_ground(args: argparse.Namespace) -> None:
    (ground.ground_annotations if args.annotations else ground.ground_video)(args)


def run_search(args: argparse.Namespace) -> None:
    search.run(args)


def run_review(args: argparse.Namespace) -> None:
    review.run(args)


def run_refit(args: argparse.Namespace) -> None:
    ground.refit(args)


def run_app(args: argparse.Namespace) -> None:
    serve = server.serve  # Imports Gradio now, so that its absence is reported before any loading.
    models = {name: getattr(args, name) for name in ("detector", "scorer", "verifier")}
    library = args.folder and views.ServedLibrary(args.folder, index=args.index, **models)
    with (
        process.raise_on_sigterm("Stopped by SIGTERM."),
        tempfile.TemporaryDirectory(prefix="omnistvg-") as scratch,
    ):
        os.environ["GRADIO_TEMP_DIR"] = f"{scratch}/uploads"
        tracker = ground.mask_tracker(args)
        manager = sessions.SessionManager(
            ground.load(args), library, pathlib.Path(scratch), tracker
        )
        with serve(manager, args.host, args.port):
            threading.Event().wait()


def run_doctor(args: argparse.Namespace) -> None:
    process.start(args)
    if config := _load_config(args) if args.config else None:
        tasks.for_config(config)  # Rejects a bad config before the slow checks begin.
    results: dict[str, dict[str, Any]] = {}

    def write_json(finished: bool) -> None:
        passed = finished and all(result["passed"] for result in results.values())
        content = {"format_version": doctor.FORMAT_VERSION, "finished": finished, "passed": passed}
        if args.json and process.is_first_host():
            outputs.write(args.json, storage.to_json(content | {"checks": results}))

    def on_result(name: str, result: dict[str, Any]) -> None:
        results[name] = result
        write_json(finished=False)
        details = {key: value for key, value in result.items() if key != "passed"}
        if process.is_first_host():
            print("ok:" if result["passed"] else "FAILED:", name)
            print(textwrap.indent(steps.format_results(details), "    "), flush=True)

    write_json(finished=False)
    doctor.run_checks(args.quick, config, args.frames, args.gpu_warning, on_result)
    write_json(finished=True)
    if failed := [name for name, result in results.items() if not result["passed"]]:
        raise UserError(f"{len(failed)} of {len(results)} checks failed: {'; '.join(failed)}.")
    if process.is_first_host():
        print(f"All {len(results)} checks passed.")


def run_train(args: argparse.Namespace) -> None:
    process.start(args)
    config = _load_config(args)
    with hosts.synchronized():
        workdir = workdirs.Workdir(_workdir_path(args, "overfit" * args.overfit))
    process.use_workdir_compilation_cache(workdir.path)
    options = args.wandb, args.accept_changes, args.words, args.fork, args.overfit, args.profile
    task = run.train(config, workdir, run.TrainOptions(*options))
    result = evaluation.after_training(workdir, task, config)
    improvement = evaluation.describe_improvement(workdir, task, result)
    if hosts.is_first():
        hint = f"Done. To score it: {workdir.command('eval')}"
        hint = evaluation.describe_overfitting(workdir, task) or hint
        print(result.message if result else hint, *improvement, sep="\n", flush=True)
    if result and (published_table := evaluation.evaluate_as_published(workdir, task)):
        print(f"\n{published_table}")


def run_eval(args: argparse.Namespace) -> None:
    process.start(args)
    with hosts.synchronized():
        workdir = workdirs.Workdir.open(args.workdir)
        workdir.copy_between_hosts()
        config = workdir.read_config(args.overrides, trust_code=args.trust_code)
        task = tasks.for_config(config, workdir.read_assets())
        task = published.PublishedTask(task.model) if args.as_published else task
    options = args.split, args.checkpoint, args.swap_sentences, args.long_videos
    job = evaluation.EvaluationJob(
        workdir, task, *options, with_trained=args.with_trained_videos, overrides=args.overrides
    )
    if message := job.run().message:
        print(message)


def run_inspect(args: argparse.Namespace) -> None:
    options = {"checkpoint": args.checkpoint, "overrides": args.overrides}
    inspector = inspection.Inspector.load(args.workdir, **options, trust_code=args.trust_code)
    name = f"{urllib.parse.quote(args.key, safe='', errors='replace')[-200:]}.html"
    is_hub = args.workdir.startswith("hf://")
    path = args.out or storage.to_path("." if is_hub else args.workdir) / "inspect" / name
    outputs.write(path, inspector.page(args.key, args.split).encode(errors="replace"))
    print("Page:", path)


def run_replay(args: argparse.Namespace) -> None:
    workdir = workdirs.Workdir(storage.to_path(args.workdir))
    workdir.stored_config()  # Raises a clear error if the folder holds no run.
    if args.config:
        config = _load_config(args)
    else:
        config = workdir.read_config(args.overrides, trust_code=args.trust_code)
    model = tasks.for_config(config, workdir.read_assets()).model
    accumulate = model.config.train.accumulate if "train.accumulate" in args.overrides else None
    result = replay.replay(workdir, model, args.step, accumulate)
    print(result.text)
    if not result.is_finite:
        raise UserError("The step is not finite.")


def run_report(args: argparse.Namespace) -> None:
    process.use_cpu_only()
    workdir = workdirs.Workdir(storage.to_path(args.workdir))
    folder = reports.evaluation_folder(workdir, args.swap_sentences, args.as_published)
    print("Report:", reports.rebuild(workdir, args.overrides, folder, args.show, args.trust_code))


def run_compare(args: argparse.Namespace) -> None:
    runs = [run_scores.read(name, args.annotations, args.protocol) for name in args.runs]
    groups = comparison.compare(runs)
    print(comparison.format_table(groups, args.format))
    stream = sys.stdout if args.format in ("text", "markdown") else sys.stderr
    print(comparison.format_notes(groups, args.changed, args.format), file=stream)


def run_export(args: argparse.Namespace) -> None:
    if args.config:
        exporting.export_pretrained(_load_config(args), args.folder)
        print(f"Wrote the pretrained weights to {args.folder}.")
    else:
        step = exporting.export_run(
            args.workdir, args.folder, args.checkpoint, args.overrides, args.trust_code
        )
        print(f"Wrote the weights of step {step} to {args.folder}.")


def run_sweep(args: argparse.Namespace) -> None:
    axes = _case_axes(args)
    for field, *values in args.vary:
        if not values:
            raise UserError(f"--vary {field} needs values, as in --vary train.batch_size 8 16 32.")
        axes.append([(f"{field}={value}", _case_overrides(f"{field}={value}")) for value in values])
    process.start(args)
    with hosts.synchronized():
        folder = storage.to_path(args.workdir)
        configs = sweep.plan(args.config, args.overrides, axes, args.seeds)
    process.use_workdir_compilation_cache(folder)
    runs = sweep.run(configs, folder, args.points, args.wandb)
    if hosts.is_first():
        print(sweep_report.table(runs))
        print(f"Table: {folder / 'sweep.csv'}\nPlot: {folder / 'sweep.png'}")


def _measure_throughput(args: argparse.Namespace) -> None:
    process.start(args)
    with hosts.synchronized():
        config, folder = _load_config(args), _workdir_path(args, "scaling")
    process.use_workdir_compilation_cache(folder)
    measured = throughput.measure(tasks.for_config(config), settings.auto_fields(config), folder)
    if hosts.is_first():
        print(throughput_report.write(folder / "throughput.json", measured, args.bandwidth))


def run_scaling(args: argparse.Namespace) -> None:
    if args.throughput:
        _measure_throughput(args)
        return
    goal = args.batches, args.target, args.budget
    search = args.rates, args.rate_ratio, args.start_power, args.points
    options = scaling.ScalingOptions(args.config, *goal, *search, args.devices, args.wandb)
    process.start(args)
    with hosts.synchronized():
        folder = _workdir_path(args, "scaling")
        configs = sweep.plan(args.config, args.overrides, _case_axes(args), args.seeds)
        experiment = scaling.Experiment(configs, folder, options)
    process.use_workdir_compilation_cache(folder)
    results = experiment.run()
    if hosts.is_first():
        print(scaling_report.format_text(results))
        print(f"Page: {folder / 'scaling.html'}")


def run_reproduce(args: argparse.Namespace) -> None:
    table = reproduce.choose(args.table, args.rows, args.variant)
    process.start(args)
    with hosts.synchronized():
        folder = storage.to_path(args.workdir)
    process.use_workdir_compilation_cache(folder)
    rows = list(reproduce.Reproduction(folder, args.variant, args.seeds, args.overrides).run(table))
    if hosts.is_first():
        print(paper_table.format_table(table, rows, args.variant, args.format))


def run_plan(args: argparse.Namespace) -> None:
    process.use_cpu_only()
    config = _load_config(args)
    model, auto_fields = tasks.for_config(config).model, settings.auto_fields(config)
    if args.tpu:
        plan = planning.plan_tpu(model, args.tpu, args.frames, auto_fields)
    else:
        plan, program = planning.plan_gpu(model, args.gpu, args.frames, auto_fields)
        if args.dump:
            outputs.write(args.dump, program.encode())
    _print_result(args, plan, planning.format_plan(plan))


def run_bench(args: argparse.Namespace) -> None:
    process.configure_cpu(trains=True)
    task = tasks.for_config(_load_config(args))
    if args.pipeline:
        results = pipeline.measure(task)
    else:
        bench = steps.StepBenchmark(task.model, frames=args.frames, videos_per_device=args.batch)
        results = bench.measure(args.repeats, by_part=args.parts, trace=args.trace)
    _print_result(args, results, steps.format_results(results))


def run_check(args: argparse.Namespace) -> None:
    args.config = args.config or check.config_for(args.folder)
    args.overrides = {"data.source": str(args.folder)} | args.overrides
    splits = check.check_splits(tasks.for_config(_load_config(args)), decode=not args.no_decode)
    report = check.summarize(splits)
    _print_result(args, report, check.format_summary(report))
    if args.sheet:
        videos = {s.result.folder / name for s in splits for name in s.result.videos.values()}
        images.check_outputs([args.sheet], [*(split.path for split in splits), *videos])
        sheet.write(args.sheet, [split.result for split in splits])
    if report["errors"]:
        raise UserError(f"{args.folder} has {len(report['errors'])} errors.")


def run_convert(args: argparse.Namespace) -> None:
    counts = convert.convert(args.sentences, args.folder, args.videos, args.tracks)
    for split, count in counts.items():
        print(f"Wrote {count} records to {args.folder / 'annos' / split}.json.")


def run_prepare(args: argparse.Namespace) -> None:
    task = tasks.for_config(_load_config(args))
    sources.download(data := task.data())
    builder = sources.builder_class(data)
    if not (available := builder.split_names(data)):
        builder.locate(data, "train")  # Raises an error that says how to get the data.
    for name in (names := [args.split] if args.split else available):
        if name in ("train", "val"):  # Training samples long videos at a lower frame rate.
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
    _print_result(args, *scoring.score_files(args.annotations, args.predictions, args.protocol))


def run_generate(args: argparse.Namespace) -> None:
    annotations.check_no_dataset_or_model(args.folder)
    videos = {"train": args.videos, "test": args.test_videos or args.videos}
    shapes.generate(args.folder, videos, args.seed, args.set)
    print(f"Wrote {videos['train']} training and {videos['test']} test videos to {args.folder}.")
