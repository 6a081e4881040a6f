"""The `omnistvg` command. It alone changes the process's environment, logging and hooks."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import TextIO

from omnistvg_jax.cli import arguments, commands, platforms, quiet
from omnistvg_jax.core import xla_workarounds
from omnistvg_jax.core.errors import TerminatedError, UserError


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments.parse(sys.argv[1:] if argv is None else argv)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would say that it lacks PyTorch.
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    os.environ.setdefault("EPATH_USE_TF", "0")  # A bucket's access is checked through gcsfs.
    log, handler = logging.getLogger("omnistvg_jax"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name need not be valid text.
        sys.stdout.reconfigure(errors="backslashreplace")
    quiet.hush_libraries()
    xla_workarounds.set_xla_flags()
    args.gpu_fault = platforms.choose()
    try:
        getattr(commands, f"run_{args.command}")(args)
        sys.stdout.flush()
    except BrokenPipeError:  # As after `| head`. Python would fail again when it flushes at exit.
        _discard(sys.stdout)
        return 141
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("error: There is not enough memory. Free some, and run it again.", file=sys.stderr)
        return 1
    except TerminatedError as notice:
        try:
            print(notice, file=sys.stderr, flush=True)
        except OSError:  # The terminal is gone.
            _discard(sys.stderr)
        return 128 + notice.number
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
    return 0


def _discard(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
