"""The `omnistvg` command. Only this package changes the environment, logging and hooks."""

import gc
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import TextIO

from omnistvg_jax.cli import arguments, commands, platforms, quiet
from omnistvg_jax.core import xla_workarounds
from omnistvg_jax.core.errors import TerminatedError, UserError

# Importing and tracing make millions of objects that stay. By default, Python would look for
# garbage among them after every few hundred.
_OBJECTS_PER_COLLECTION = 200_000


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    args = arguments.parse(sys.argv[1:] if argv is None else argv)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # Hides its warning about PyTorch.
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    os.environ.setdefault("EPATH_USE_TF", "0")  # Reads buckets with gcsfs, not TensorFlow.
    log, handler = logging.getLogger("omnistvg_jax"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file name need not be valid Unicode.
        sys.stdout.reconfigure(errors="backslashreplace")
    quiet.silence_libraries()
    xla_workarounds.set_xla_flags()
    args.gpu_warning = platforms.select_platforms()
    try:
        getattr(commands, f"run_{args.command}")(args)
        sys.stdout.flush()
    except BrokenPipeError:  # As after `| head`. Python would fail again when it flushes at exit.
        _redirect_to_devnull(sys.stdout)
        return 141
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("error: There is not enough memory. Free some, and run it again.", file=sys.stderr)
        return 1
    except TerminatedError as termination:
        try:
            print(termination, file=sys.stderr, flush=True)
        except OSError:  # The terminal is gone.
            _redirect_to_devnull(sys.stderr)
        return 128 + termination.number
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
    return 0


def _redirect_to_devnull(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
