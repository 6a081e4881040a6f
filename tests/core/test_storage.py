import contextlib
import io

import pytest

from omnistvg_jax import UserError, cli
from omnistvg_jax.core import outputs, storage
from tests import helpers


def use_buckets(source):
    folder = storage.to_path("gs://bucket/a/eval")
    storage.write_atomically(folder / "b.json", b"mine")
    outputs.write(folder / "b.json", b"new")
    outputs.back_up(folder)
    assert (folder.parent / "eval.1.bak/b.json").read_bytes() == b"new"
    assert (folder.parent / "eval.1.bak/b.json.1.bak").read_bytes() == b"mine"
    assert not (folder / "b.json").exists()

    with pytest.raises(UserError, match="no bucket 'absent'"):
        storage.to_path("gs://absent/data")
    flags = helpers.flags(data__source=source, data__prepared_dir="gs://closed/data")
    with contextlib.redirect_stderr(stderr := io.StringIO()):
        assert cli.main(["prepare", "--config=omnitube:demo", *flags]) == 1
    assert "gcloud auth" in stderr.getvalue() and "Decoding" not in stderr.getvalue()


def test_a_bucket_keeps_backups_and_an_unusable_one_is_named_before_any_work(bucket, shapes):
    helpers.call_apart(use_buckets, str(shapes))


def test_tensorflows_files_can_be_read(tmp_path):
    class File:
        """Like `tf.io.gfile.GFile`, it has no `readinto`, and its `seek` returns nothing."""

        def __init__(self, file):
            self.read, self.tell, self._file = file.read, file.tell, file

        def seek(self, *place):
            self._file.seek(*place)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self._file.close()

    class Remote(type(tmp_path)):
        def open(self, mode):
            return File(super().open(mode))

    (path := tmp_path / "a.json").write_text('{"a": 1}')
    assert storage.read_json(Remote(path)) == {"a": 1}
    assert storage.sha256(Remote(path)) == storage.sha256(path)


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
