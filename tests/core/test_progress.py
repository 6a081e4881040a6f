import os
import subprocess
import sys

from omnistvg_jax.core import progress


def test_a_log_gets_a_bars_first_and_last_state_and_no_passing_bar(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    for leave in (True, False):
        assert list(progress.bar(range(50), f"{leave}", leave=leave, mininterval=0)) == [*range(50)]
    printed = capsys.readouterr().err
    assert printed.count("True") == 2 and "50/50" in printed and "False" not in printed


def test_a_reader_that_has_left_ends_a_command_quietly(shapes):
    reader, writer = os.pipe()
    os.close(reader)
    annotations = shapes / "annos/test.json"
    command = [sys.executable, "-m", "omnistvg_jax", "score", annotations, annotations]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
