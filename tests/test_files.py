import pytest

from cntk_layers.files import atomic_write, remove_drafts


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    path = tmp_path / "model"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("model", b"old")]


def test_an_error_names_the_users_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing.model'"), atomic_write(tmp_path / "missing" / "model"):
        pass


def test_only_the_drafts_of_that_file_are_removed(tmp_path):
    for name in (".a[1].0123abcd.tmp", ".a1.0123abcd.tmp", "a[1]"):
        (tmp_path / name).touch()
    remove_drafts(tmp_path / "a[1]")
    assert sorted(p.name for p in tmp_path.iterdir()) == [".a1.0123abcd.tmp", "a[1]"]
