"""A step that is not finite is explained, saved and replayed, and a run is forked past it."""

import itertools
import json
import shlex
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import omnistvg_jax
from omnistvg_jax import cli
from omnistvg_jax.core.arrays import Batch
from omnistvg_jax.formats.checkpoints import Checkpoints
from omnistvg_jax.models import variables
from omnistvg_jax.networks.repetition import traced_once
from omnistvg_jax.report.history import read_history
from omnistvg_jax.training import diagnosis, replay
from omnistvg_jax.training.step import Objective, gradient_norms
from tests import helpers
from tests.training import runs

PLANTED = """
import jax.numpy as jnp
from omnistvg_jax import load_config
from tests.training.linear_model import LinearModel

class Planted(LinearModel):
    def loss(self, params, batch, key, matcher, gather):
        size = self.apply(params, batch.inputs, key).boxes_cxcywh.mean((1, 2, 3, 4))
        weight = jnp.where(batch.step < 24, 1.0, 0.0)
        ratio = weight * size / weight
        return super().loss(params, batch, key, matcher, gather) | {"ratio": ratio}

def get_config():
    config = load_config("omnitube:demo")
    config.code = {"model": Planted}
    return config
"""


def weights(workdir, step):
    checkpoints = Checkpoints(workdir / "checkpoints")
    shapes = {path: jnp.zeros(x.shape) for path, x in checkpoints.weight_shapes(step).items()}
    return jax.device_get(checkpoints.weights(step, shapes, ema=False))


def test_a_planted_zero_over_zero_is_named_replayed_and_forked_past(
    shapes, tmp_path, capsys, monkeypatch
):
    (file := tmp_path / "planted.py").write_text(PLANTED)
    train, _, _, *flags = runs.train_command(shapes, run := tmp_path / "run", train__max_skipped=2)
    assert cli.main([train, f"--config={file}", f"--workdir={run}", *flags]) == 1
    printed = capsys.readouterr().err
    explanation = (
        "Not finite: loss/ratio. The network's outputs are finite, so the cause is in the loss. "
        "The parts whose gradient is not finite: head."
    )
    assert f"Step 25: {explanation}" in printed and printed.count("To run it again") == 1
    assert np.load(run / "nonfinite/25/batch.npz")["inputs.frames"].shape[0] == 3

    command = shlex.split(printed.partition("To run it again: omnistvg")[2].splitlines()[0])
    file.write_text(PLANTED.replace("/ weight", "/ (weight + 1e-9)"))
    assert cli.main(command) == 1  # It runs the run's own copy of the code.
    assert explanation in capsys.readouterr().out
    assert cli.main([*command, f"--config={file}", *flags]) == 0
    assert "The step is finite now" in capsys.readouterr().out
    assert cli.main([*command, "--step=3"]) == 1
    assert "only of the steps 25" in capsys.readouterr().err

    assert cli.main(["report", f"--workdir={run}"]) == 0
    page = (run / "report.html").read_text()
    assert "step 25 of 40" in page and "gradient_norm/head" in page and "2 steps in a row" in page

    fork = printed.split()[-1].removesuffix(".")
    assert fork == f"--fork={run}/checkpoints/20"
    assert cli.main([train, f"--config={file}", f"--workdir={tmp_path}/new", *flags, fork]) == 0
    assert cli.main(shlex.split(capsys.readouterr().out.partition("it: omnistvg")[2])) == 0
    history = read_history(tmp_path / "new")
    assert history[:4] == read_history(run)[:4] and history[4]["step"] == 25
    assert (history[-1]["step"], history[-1]["skipped_steps"]) == (40, 0)

    monkeypatch.setattr(replay, "_MAX_BATCH_BYTES", 1)
    file.write_text(PLANTED)
    assert cli.main([train, f"--config={file}", f"--workdir={run}", *flags]) == 1
    assert cli.main(command) == 1
    printed = capsys.readouterr().out
    assert "with 1 of its 3 videos" in printed and explanation in printed


class Stage(nn.Module):
    function: object = jnp.tanh

    @nn.compact
    def __call__(self, x):
        return self.function(nn.Dense(2)(x))


class Chain(nn.Module):
    function: object

    @nn.compact
    def __call__(self, x, *, train):
        last = Stage(name="last")
        x = last(nn.remat(Stage)(self.function, name="middle")(last(Stage(name="first")(x))))
        self.sow("losses", "sown", x.mean())
        return x


def root_of_zero(x):
    return jnp.sqrt(0 * x)


@pytest.mark.parametrize(
    ("in_network", "in_loss", "said"),
    [
        (
            lambda x: jnp.log(-abs(x)),
            abs,
            "first module with an output that is not finite is middle.",
        ),
        (abs, root_of_zero, "The loss is finite, but the gradient of loss/second is not."),
        (root_of_zero, abs, "The gradient is first not finite in last"),
    ],
)
def test_the_origin_is_found(in_network, in_loss, said):
    shapes = {f"{n}/Dense_0/kernel": np.ones((2, 2)) for n in ("first", "middle", "last")}
    shapes |= {path.replace("kernel", "bias"): np.ones(2) for path in shapes}
    assert said in explained(Chain(in_network), helpers.noise_like(shapes), in_loss)


def test_the_origin_is_found_among_layers_that_share_a_trace():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return Stage(jnp.log, name="late")(Stage(name="early")(x))

    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x, *, train):
            layer_type = traced_once(self, Layer)
            for name in "cba":
                x = layer_type(name=name)(x)
            return x

    params = {}
    for layer, stage in itertools.product("abc", ("early", "late")):
        params[f"{layer}/{stage}/Dense_0/kernel"] = np.zeros((2, 2))
        params[f"{layer}/{stage}/Dense_0/bias"] = np.full(2, -1.0 if layer == "b" else 1.0)
    assert "not finite is b/late." in explained(Stack(), params, abs)


def explained(network, params, in_loss):
    inputs = np.ones((2, 2), np.float32)

    class Model:
        def loss(self, params, batch, key, matcher, gather):
            x = variables.apply(network, params, batch.inputs, key).sum(1)
            return {"first": x, "second": in_loss(x)}

    @jax.jit
    def run(params):
        batch, step = Batch(jnp.array(inputs), None, jnp.arange(2)), jnp.int32(0)
        objective = Objective(Model(), None, None, 2, True, {}, step, step, batch)
        norms = gradient_norms(objective.gradients(params, []).gradients)
        return diagnosis.find_nonfinite(objective, params, []), norms

    return diagnosis.explain(*run(params))


def test_a_fork_goes_on_as_the_run_did_unless_its_rate_is_changed(
    linear_run, shapes, tmp_path, capsys
):
    source = shutil.copytree(linear_run, tmp_path / "source")
    fork, slower = f"--fork={source}/checkpoints/20", {"optimizer.learning_rate": 1e-4}
    assert cli.main([*runs.train_command(shapes, tmp_path / "same"), fork]) == 0
    np.testing.assert_equal(weights(tmp_path / "same", 40), weights(source, 40))

    command = [*runs.train_command(shapes, new := tmp_path / "slower", **slower), fork]
    assert cli.main(command) == 0
    rates = [[row["learning_rate"] for row in read_history(run)] for run in (new, source)]
    np.testing.assert_allclose(np.divide(*rates), [1] * 4 + [0.1] * 4, rtol=1e-5)
    assert cli.main(runs.eval_command(new)) == 0
    change = "change in optimizer.learning_rate (from 0.001 to 0.0001) after step 20"
    assert change in capsys.readouterr().out

    whole = weights(new, 40)
    for folder in (new / "checkpoints/40", source / "checkpoints/20"):
        shutil.rmtree(folder)
    for _ in range(2):  # The same command resumes, and then finds nothing left to do.
        assert cli.main(command) == 0
    np.testing.assert_equal(weights(new, 40), whole)
    assert json.loads((new / "run.json").read_text())["starts"][-1]["fork"] == fork[7:]


@pytest.mark.parametrize(
    ("checkpoint", "fields", "said"),
    [
        ("/checkpoints/20", {"model.width": 32}, "A fork cannot change model.width from 16 to 32"),
        ("/checkpoints/20", {"optimizer.name": "muon"}, "A fork cannot change optimizer.name"),
        ("/checkpoints/7", {}, "There is no checkpoint '7'"),
        ("", {}, "needs more train.steps"),
        ("/eval", {}, "has no config.json"),
    ],
)
def test_a_fork_that_cannot_work_is_refused(
    linear_run, shapes, tmp_path, capsys, checkpoint, fields, said
):
    command = runs.train_command(shapes, tmp_path, **fields)
    assert cli.main([*command, f"--fork={linear_run}{checkpoint}"]) == 1
    assert said in capsys.readouterr().err and not (tmp_path / "config.json").exists()


def test_a_fork_does_not_pass_for_another_run(linear_run, shapes, tmp_path, capsys):
    copy = shutil.copytree(linear_run, tmp_path / "copy")
    assert cli.main([*runs.train_command(shapes, copy), f"--fork={linear_run}"]) == 1
    assert "was not forked from" in capsys.readouterr().err


@pytest.mark.parametrize(("keep", "kept"), [(0, [8, 16, 24, 32, 40]), (3, [24, 32, 40])])
def test_a_field_says_how_many_checkpoints_are_kept(shapes, tmp_path, keep, kept):
    fields = {"train.keep_checkpoints": keep, "train.checkpoint_every": 8, "train.eval_every": 40}
    assert cli.main(runs.train_command(shapes, tmp_path, **fields)) == 0
    assert runs.saved_steps(tmp_path) == kept


def test_init_from_loads_the_tensors_that_match_and_lists_the_rest(
    linear_run, shapes, tmp_path, warnings
):
    fields = (
        helpers.TINY
        | helpers.LEAN
        | {"data.source": shapes, "init_from": linear_run, "model.width": 32}
    )
    fields |= {"optimizer.frozen": ("frozen/*",), "train.steps": 1, "train.then_evaluate": False}
    omnistvg_jax.train(omnistvg_jax.load_config(str(runs.CONFIG), fields | {"seed": 1}), tmp_path)
    new, old = weights(tmp_path, 1), weights(linear_run, 40)
    np.testing.assert_equal(new["frozen/kernel"], old["frozen/kernel"])
    assert new["head/kernel"].shape == (512, 32)
    assert "Not found there, so initialised anew: all of head." in warnings()
