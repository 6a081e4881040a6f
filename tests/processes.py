"""Runs `omnistvg` in a process of its own, forked from one that has imported its libraries."""

import multiprocessing
import os
import resource
import signal
import sys
import tempfile

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["omnistvg_jax.training.run", "omnistvg_jax.training.evaluation"])


def _main(command, devices, output, max_file_bytes):
    import gc

    import jax

    from omnistvg_jax import cli

    gc.set_threshold(200_000)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under `nohup`.
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream.fileno())
    jax.config.update("jax_num_cpu_devices", devices)
    if max_file_bytes:  # As on a full disk, which would also truncate the cached programs.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e6)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    try:
        sys.exit(cli.main(command))
    finally:
        jax.distributed.shutdown()  # A forked process does not run JAX's handler at exit.


class Forked:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, command, devices, max_file_bytes=None):
        self._output = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        arguments = command, devices, self._output.name, max_file_bytes
        self._process = _context.Process(target=_main, args=arguments)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def communicate(self, timeout=None):
        self._process.join(timeout)
        return self._output.read(), None
