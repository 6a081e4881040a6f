import pytest

from omnistvg_jax import settings, tasks
from omnistvg_jax.core.errors import UserError


@pytest.mark.parametrize("variant", ["", ":release", ":baseline", ":demo", ":small", ":open"])
def test_every_variant_is_valid_and_survives_saving(variant, tmp_path):
    config = settings.load(f"configs/omnitube.py{variant}")
    tasks.for_config(config)
    settings.save(config, tmp_path / "config.json")
    assert settings.read(tmp_path / "config.json") == config == settings.load(f"omnitube{variant}")


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("train.steps", "1e3", 1000),
        ("model.dropout", "0", 0.0),
        ("model.use_motion", "FALSE", False),
        ("model.use_motion", "0", False),
        ("data.canvas", "(64, 96)", (64, 96)),
        ("data.canvas", "64,96", (64, 96)),
        ("optimizer.frozen", "()", ()),
        ("data.source", "2024", "2024"),
    ],
)
def test_overrides_keep_the_field_type(name, text, value):
    actual = settings.override(settings.load("omnitube"), {name: text})[name]
    assert (actual, type(actual)) == (value, type(value))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train.batchsize", "2", "did you mean 'train.batch_size'"),
        ("train.steps", "1.5", "steps must be a valid integer"),
        ("model.use_motion", "maybe", "use_motion must be a valid boolean"),
        ("train.batch_size", "0", "train.batch_size must be greater than or equal to 1, not 0"),
        ("model.anchors", "grid", "anchors must be 'learned' or 'text', not 'grid'"),
        ("model.heads", "7", "multiple of 28"),
        ("data.canvas", "64", "canvas must have at least 2 items"),
        ("optimizer.learning_rate", "nan", "learning_rate must be a finite number"),
        ("inference.keep_threshold", "2", "keep_threshold must be less than or equal to 1"),
        ("optimizer.frozen", "text/*,motion/*", "must be a tuple"),
        ("optimizer.schedule", "cos", "schedule must be 'by_part', 'constant', 'cosine' or"),
        ("optimizer.cooldown", "100", "cooldown must be less than or equal to 1"),
        ("train.double_batch_at", "100,0", "double_batch_at must be greater than or equal to 1"),
        ("train.double_batch_at", "9," * 12, "doubles the batch of 32 12 times"),
        ("train.eval_examples", "0", "eval_every and train.eval_examples are both 0"),
    ],
)
def test_bad_overrides_are_explained(name, text, message):
    with pytest.raises(UserError, match=message):
        tasks.for_config(settings.override(settings.load("omnitube"), {name: text}))


def test_a_mistyped_variant_gets_the_nearest():
    with pytest.raises(UserError, match="did you mean 'demo'"):
        settings.load("omnitube:dmeo")


def test_a_model_is_found_by_its_name():
    config = settings.load("tubedetr:demo")
    assert tasks.for_config(config).model.NAME == "TubeDETR."
    with pytest.raises(UserError, match="did you mean 'tubedetr'"):
        tasks.for_config(settings.override(config, {"model_name": "tubeDTER"}))
