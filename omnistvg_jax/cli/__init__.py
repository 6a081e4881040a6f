"""The `omnistvg` command. Each command's module is imported only when it runs."""

import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence

from omnistvg_jax import platforms
from omnistvg_jax.cli import arguments, quiet
from omnistvg_jax.errors import TerminatedError, UserError


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments.parse(sys.argv[1:] if argv is None else argv)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would say that it lacks PyTorch.
    log, handler = logging.getLogger("omnistvg_jax"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name need not be valid text.
        sys.stdout.reconfigure(errors="backslashreplace")
    quiet.hush_libraries()
    platforms.choose()
    try:
        importlib.import_module(f"{__name__}.{args.command}").run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # As after `| head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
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
