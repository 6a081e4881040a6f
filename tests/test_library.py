"""The Python interface is a guest in its user's process."""

import logging
import os
import signal
import subprocess
import sys
import warnings


def process_state():
    root, own = logging.getLogger(), logging.getLogger("omnistvg_jax")
    return {
        "environment": dict(os.environ),
        "logging": [
            (log.level, log.handlers[:], log.filters[:], log.propagate) for log in (root, own)
        ],
        "hooks": (sys.excepthook, sys.unraisablehook, warnings.showwarning, sys.stdout, sys.stderr),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
    }


def ground_as_a_user_does(workdir, video, output):
    import jax

    del os.environ["JAX_PLATFORMS"]  # The command line would set it. JAX has read it by now.
    before, settings = process_state(), dict(jax.config.values)
    from omnistvg_jax import Grounder

    Grounder.load(workdir or None, fps=0.1).ground(video, "the red square glows").save_video(output)
    after = process_state()
    for name in before:
        assert after[name] == before[name], name
    assert {name: jax.config.values[name] for name in settings} == settings


def test_importing_and_grounding_leave_the_process_alone(run, shapes, tmp_path):
    arguments = run, shapes / "videos/test-00000.mp4", tmp_path / "a.mp4"
    subprocess.run([sys.executable, __file__, *arguments], check=True)
    assert (tmp_path / "a.mp4").exists()


def test_so_does_the_zero_shot_engine(siglip, shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    arguments = "", shapes / "videos/test-00000.mp4", tmp_path / "a.mp4"
    subprocess.run([sys.executable, __file__, *arguments], check=True)


if __name__ == "__main__":
    ground_as_a_user_does(*sys.argv[1:])
