import pytest

import hexp
from hexp.storage import check_settings_unchanged, write_atomically


def test_write_atomically_does_not_mix_concurrent_writers(tmp_path):
    path = tmp_path / "file"
    with write_atomically(path) as first_path, first_path.open("w") as first_file:
        first_file.write("a" * 10)
        first_file.flush()
        with write_atomically(path) as second_path:
            second_path.write_text("b" * 30)
        assert path.read_text() == "b" * 30
        first_file.write("a" * 10)
    assert path.read_text() == "a" * 20
    assert list(tmp_path.iterdir()) == [path]


def test_write_atomically_keeps_the_old_content_on_failure(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError, match="disk"), write_atomically(path) as temporary_path:
        temporary_path.write_text("ne")
        raise OSError("The disk is full.")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_check_settings_unchanged_names_the_old_and_new_values(tmp_path):
    check_settings_unchanged(tmp_path, {"labels": ["a"]}, {"labels": ("a",)})
    with pytest.raises(hexp.InputError, match=r"`budget` was 50 and is now 9\. Pass a different `out`"):
        check_settings_unchanged(tmp_path, {"budget": 50, "seed": 0}, {"budget": 9, "seed": 0})
