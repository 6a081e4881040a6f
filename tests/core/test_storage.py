import pytest

from omnistvg_jax import cli
from tests import helpers


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "no bucket 'absent'"), ("closed", "gcloud auth")]
)
def test_a_bucket_that_cannot_be_used_is_named_before_any_work(bucket, shapes, name, message):
    fields = helpers.flags(data__source=shapes, data__prepared_dir=f"gs://{name}/data")
    process = helpers.spawn(["prepare", "--config=omnitube:demo", *fields])
    [output] = helpers.finish(process, status=1)
    assert message in output and "Traceback" not in output and "Decoding" not in output


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --config=omnitube:demo --workdir=s3://b/run", "neither a local path nor"),
        ("prepare --config=omnitube:demo --config.data.source=gs://b/v", "data.source must be"),
    ],
)
def test_an_address_is_never_taken_for_a_local_folder(
    command, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert cli.main(command.split()) == 1
    assert message in capsys.readouterr().err
    with pytest.raises(SystemExit):
        cli.main(["generate", "gs://b/videos"])
    assert "must be a path on this machine" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
