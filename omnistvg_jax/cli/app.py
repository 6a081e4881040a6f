"""`omnistvg app`."""

import argparse
import os
import pathlib
import tempfile
import threading

from omnistvg_jax.app import page, views
from omnistvg_jax.app.sessions import SessionManager
from omnistvg_jax.cli import ground, process


def run(args: argparse.Namespace) -> None:
    folder = args.folder and views.ServedLibrary(args.folder, index=args.index, scorer=args.scorer)
    with (
        process.stoppable("Stopped by SIGTERM."),
        tempfile.TemporaryDirectory(prefix="omnistvg-") as name,
    ):
        scratch, runner = pathlib.Path(name), ground.load(args)
        os.environ["GRADIO_TEMP_DIR"] = str(scratch / "uploads")
        if folder:
            folder.share(runner.engine)
        with page.serving(SessionManager(runner, folder, scratch), scratch, args.host, args.port):
            threading.Event().wait()
