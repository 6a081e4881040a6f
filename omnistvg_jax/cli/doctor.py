"""The `doctor` command."""

import argparse
import textwrap
from typing import Any

from omnistvg_jax import settings, tasks
from omnistvg_jax.benchmark import doctor, steps
from omnistvg_jax.cli import process
from omnistvg_jax.core import outputs, storage
from omnistvg_jax.core.errors import UserError


def run(args: argparse.Namespace) -> None:
    process.start(args)
    config = settings.override(settings.load(args.config), args.overrides) if args.config else None
    if config:
        tasks.for_config(config)
    results: dict[str, dict[str, Any]] = {}
    speaks = process.is_first()

    def write(finished: bool) -> None:
        passed = finished and all(result["passed"] for result in results.values())
        content = {"format_version": doctor.FORMAT_VERSION, "finished": finished, "passed": passed}
        if args.json and speaks:
            outputs.write(args.json, storage.to_json(content | {"checks": results}))

    def keep(name: str, result: dict[str, Any]) -> None:
        results[name] = result
        write(finished=False)
        details = steps.format_results(
            {key: value for key, value in result.items() if key != "passed"}
        )
        if speaks:
            verdict = "ok" if result["passed"] else "FAILED"
            print(f"{verdict}: {name}", textwrap.indent(details, "    "), sep="\n", flush=True)

    write(finished=False)
    doctor.run_checks(args.quick, config, args.frames, args.gpu_fault, keep)
    write(finished=True)
    if failed := [name for name, result in results.items() if not result["passed"]]:
        raise UserError(f"{len(failed)} of {len(results)} checks failed: {'; '.join(failed)}.")
    if speaks:
        print(f"All {len(results)} checks passed.")
