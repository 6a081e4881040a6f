import dataclasses
import json
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import venv

import jax
import numpy as np
import pytest
from flax import traverse_util

from omnistvg_jax import settings, tasks
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import weight_files as files
from omnistvg_jax.pipelines import sources
from omnistvg_jax.report.history import read_history
from omnistvg_jax.tasks.tubes import TubeTask
from tests import processes

TINY = {
    "matcher": "device",  # JAX's compilation cache keeps no program that calls the host.
    "model.width": "16",
    "model.feedforward": "16",
    "model.encoder_layers": "1",
    "model.decoder_layers": "1",
    "model.appearance.width": "4",
    "model.text.width": "16",
    "train.batch_size": "3",
    "train.steps": "40",
    "train.log_every": "5",
    "train.eval_every": "20",
    "train.checkpoint_every": "20",
    "inference.videos_per_device": "2",
    "inference.keep_threshold": "1",
}
# Runs of the whole trainer cost as much as they have trained arrays, so theirs are fewer still.
LEAN = {
    "data.canvas": "16,16",
    "model.appearance.depths": "1,",
    "model.feedforward": "64",  # Large enough to be sharded.
    "model.use_motion": "false",
    "model.spatial_attention": "false",
    "model.temporal_attention": "false",
    "optimizer.frozen": "('appearance*', 'text*', 'encoder/layer*', '*/attention/*', '*/norm/*')",
}


def tiny_config(**overrides):
    renamed = {name.replace("__", "."): str(value) for name, value in overrides.items()}
    return settings.override(settings.load("omnitube:demo"), TINY | renamed)


def open_split(config, name):
    return sources.open_split(tasks.for_config(config).data(), name)


def flags(**fields):
    return [f"--config.{name.replace('__', '.')}={value}" for name, value in fields.items()]


def train_command(source, workdir, **fields):
    fields = TINY | LEAN | {"data.source": source, "data.val_fraction": 0.25} | fields
    return ["train", "--config=omnitube:demo", f"--workdir={workdir}", *flags(**fields)]


def moments_command(workdir, **fields):
    sizes = {"data.generated_videos": 200, "train.steps": 150, "train.log_every": 1}
    sizes |= {
        "matcher": "device",
        "train.batch_size": 16,
        "model.width": 32,
        "model.feedforward": 32,
        "model.heads": 2,
    }
    return ["train", "--config=rgtr:demo", f"--workdir={workdir}", *flags(**sizes | fields)]


def copy_at_step_20(run, folder):
    return shutil.copytree(run, folder / "run", ignore=shutil.ignore_patterns("40", "eval"))


def downloaded(name):
    try:
        files.locate(name)
    except UserError as error:
        pytest.skip(f"cannot download {name}: {error}")
    return name


def environment_without_us(folder):
    """Returns the bin/ of a new virtual environment that has all of this one's other packages."""
    venv.create(folder)
    (libraries := folder / "libraries").mkdir()
    for path in pathlib.Path(sysconfig.get_path("purelib")).iterdir():
        if "omnistvg" not in path.name:
            (libraries / path.name).symlink_to(path)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(str(libraries))
    return folder / "bin"


def spy(monkeypatch, owner, name, calls):
    """Adds the arguments of each call of that function to `calls`."""
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or real(*a, **k))


def spoil_labels(monkeypatch, *keys):
    """Makes the boxes of the records whose keys start so NaN."""
    labelled = TubeTask.read_labelled

    def spoiled(task, split, summary, window):
        clip, labels = labelled(task, split, summary, window)
        factor = np.nan if summary.key.startswith(keys) else 1
        return clip, dataclasses.replace(labels, boxes_cxcywh=labels.boxes_cxcywh * factor)

    monkeypatch.setattr(TubeTask, "read_labelled", spoiled)


class Redness:
    """A scorer that sees only how red a picture is."""

    side = 8

    def __init__(self, source):
        self.identity = lambda: source

    def embed(self, picture):
        return np.asarray(picture).mean((0, 1)) / 255

    def embed_all(self, pictures):
        return map(self.embed, pictures)

    def logits(self, embeddings, said):
        return embeddings @ [10, -10, 0] - 5


def upload(page, path):
    """Gives the app a video, in place of the one that it has."""
    with page.expect_response("**/upload?*"):
        page.locator("#app input[type=file]").set_input_files(path)
    page.get_by_text(f"Uploaded: {path.name}").wait_for()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def spawn(command, devices=2, *, fresh=False):
    """Starts `omnistvg` in a process of its own, with that many simulated devices.

    Only a `fresh` one reads today's environment, as it must to stay on the mock bucket.
    """
    if not fresh and "STORAGE_EMULATOR_HOST" not in os.environ:
        return processes.Forked(list(map(str, command)), devices)
    return subprocess.Popen(
        [sys.executable, "-m", "omnistvg_jax", *map(str, command)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def spawn_at(home, command, **environment):
    """Starts `omnistvg` on a machine of one device whose whole disk is the folder `home`."""
    home.mkdir(exist_ok=True)
    own = {"XDG_CACHE_HOME": "cache", "TFDS_DATA_DIR": "tfds", "HF_HOME": "hub"}
    environment |= {name: str(home / folder) for name, folder in own.items()}
    inherited = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    return subprocess.Popen(
        [sys.executable, "-m", "omnistvg_jax", *map(str, command)],
        cwd=home,
        env=inherited | {"JAX_NUM_CPU_DEVICES": "1"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def call_apart(function, *args):
    """Calls a test module's function in a new process, which is what the mock bucket serves."""
    script = f"import runpy; runpy.run_path({function.__code__.co_filename!r})"
    script += f"[{function.__name__!r}](*{args!r})"
    root = pathlib.Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", script], cwd=root, check=True)


def spawn_hosts(command, devices=1):
    """Starts two hosts that meet on a free port of the loopback interface."""
    common = f"--coordinator=127.0.0.1:{free_port()}", "--num_processes=2"
    return [spawn([*command, *common, f"--process_id={host}"], devices) for host in range(2)]


def finish(*processes, status=0):
    """Returns what each process printed."""
    try:
        outputs = [process.communicate(timeout=1500)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert {process.returncode for process in processes} == {status}, "\n".join(outputs)
    return outputs


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.002)


def losses(workdir):
    return [row["loss"] for row in read_history(workdir)]


def record(objects=(((0, 0, 10, 10),) * 4,), start=0, **fields):
    """An annotation whose span is as long as its first object."""
    return {
        "width": 100,
        "height": 50,
        "img_num": 20,
        "fps": 10.0,
        "st_frame": start + 1,
        "end_frame": start + len(objects[0]),
        "caption": "A man feeds two dogs",
        "bbox": [
            {"position_id": 1, "temp": [start, start + len(boxes)], "bbox": list(map(list, boxes))}
            for boxes in objects
        ],
        **fields,
    }


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def parameter_shapes(module, part, *inputs):
    variables = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    return traverse_util.flatten_dict({part: variables["params"]}, sep="/")


def apply(module, params, part, *inputs):
    variables = {"params": traverse_util.unflatten_dict(params, sep="/")[part]}
    return np.asarray(jax.jit(module.apply)(variables, *inputs))


def noise_like(shapes, seed=0):
    """Parameters with no zeros to hide a fault behind, drawn without compiling anything."""
    rng = np.random.default_rng(seed)

    def draw(path, shape):
        if path.endswith(("scale", "variance")):
            return rng.uniform(0.5, 1, shape)
        return rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]) if len(shape) > 1 else 10)

    return {path: draw(path, value.shape).astype(np.float32) for path, value in shapes.items()}


def relative_error(actual, expected):
    return np.abs(actual - expected).max() / np.abs(expected).max()
