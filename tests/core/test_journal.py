from omnistvg_jax.core.journal import Journal


def test_a_journals_damaged_line_counts_as_not_done(tmp_path):
    Journal(path := tmp_path / "journal").add("work", "0a0b")
    assert Journal(path).get("work") == "0a0b"
    path.write_bytes(path.read_bytes().replace(b'"0a0b"', b'"0a0c"'))
    assert Journal(path).get("work") is None
