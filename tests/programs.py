"""Lets the commands that one worker runs share their traced and compiled programs.

JAX's own cache spares no tracing, and keeps no program that calls the host's matcher.
"""

from omnistvg_jax.inference import batching, grounder
from omnistvg_jax.models import base
from omnistvg_jax.training import evaluator, memory, parallel

_made = {}


def _once(make, model, *fields):
    """`fields` must name all that shapes the program, besides the network and its inputs."""
    network, data = model.network, model.config.data
    inputs = [getattr(data, name, None) for name in ("canvas", "video_widths", "sentence_width")]
    inputs.append(getattr(model, "_widths", None))
    own = model.config.code, model.config.options
    built = network.spec.dtype, network.spec.fused, getattr(network, "num_classes", None)
    if (key := repr([network.config, built, inputs, own, fields])) not in _made:
        _made[key] = make()
    return _made[key]


class _TrainStep(parallel.TrainStep):
    def __init__(self, model, optimizer, devices, matcher, accumulate):
        super().__init__(model, optimizer, devices, matcher, accumulate)
        config, common = (
            model.config,
            (devices.mesh, model.config.parallel, model.config.optimizer.frozen),
        )
        fields = config.loss, config.matcher, matcher, optimizer.batch_size
        self._gradients = _once(lambda: self._gradients, model, common, fields)
        self._update_key = model, common, optimizer

    def _compile_update(self):
        return _once(super()._compile_update, *self._update_key)


def _batcher(model, rows, devices):
    fields = model.config.inference, model.config.loss, rows, devices.mesh
    return _once(lambda: batching.Batcher(model, rows, devices), model, fields)


def share(patch):
    trace = base._trace.__wrapped__
    patch.setattr(base, "_trace", lambda model: _once(lambda: trace(model), model))
    patch.setattr(memory, "TrainStep", _TrainStep)
    patch.setattr(evaluator, "Batcher", _batcher)
    patch.setattr(grounder, "Batcher", _batcher)
