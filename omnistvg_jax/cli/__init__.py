"""The `omnistvg` command. Each command's module is imported only when it runs."""

import importlib
import logging
import os
import sys
from collections.abc import Sequence

from omnistvg_jax import platforms
from omnistvg_jax.cli import arguments
from omnistvg_jax.errors import TerminatedError, UserError


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments.parse(sys.argv[1:] if argv is None else argv)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would say that it lacks PyTorch.
    platforms.skip_absent_tpu()
    log, handler = logging.getLogger("omnistvg_jax"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    logging.getLogger("absl").addFilter(_errors_only)
    try:
        importlib.import_module(f"{__name__}.{args.command}").run(args)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except TerminatedError as notice:
        print(notice, file=sys.stderr)
        return 143
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
    return 0


def _errors_only(record: logging.LogRecord) -> bool:
    """TFDS and Orbax warn about ordinary use, such as a data set that is not yet prepared."""
    # Orbax also logs the traceback of a failed save, which is raised and reported anyway.
    return record.levelno >= logging.ERROR and not record.exc_info
