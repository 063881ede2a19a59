"""A stale, damaged or unwritable cache costs only a compile."""

import logging

import numba
import pytest

from triton_ssd.engines.native.cpu import kernel_cache


def triple(value):
    return 3 * value


def start_compiles():
    """What a new process does. Returns whether it had to compile."""
    kernel = numba.njit(triple)
    with kernel_cache.cached_kernels("test", [kernel]):
        assert kernel(5) == 15
    return not kernel.stats.cache_hits


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert start_compiles()
    (file,) = tmp_path.rglob("*.zip")
    return file


def test_a_second_start_compiles_nothing(archive):
    assert not start_compiles()


def flip_middle(data):
    return data[: len(data) // 2] + bytes(byte ^ 1 for byte in data[len(data) // 2 :][:8]) + data[len(data) // 2 + 8 :]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[: len(data) // 2], flip_middle])
def test_a_damaged_cache_is_replaced(archive, damage):
    archive.write_bytes(damage(archive.read_bytes()))
    assert start_compiles()
    assert not start_compiles()


def test_another_python_does_not_use_the_cache(archive, monkeypatch):
    monkeypatch.setattr(kernel_cache.sys, "version", "another")
    assert start_compiles()


def test_an_edit_to_any_kernel_source_makes_the_cache_stale(tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    monkeypatch.setattr(kernel_cache, "__file__", str(tmp_path / "cpu" / "kernel_cache.py"))
    (tmp_path / "cpu" / "helper.py").write_text("before")
    assert (start_compiles(), start_compiles()) == (True, False)
    (tmp_path / "cpu" / "helper.py").write_text("after")
    assert start_compiles()


def test_an_edit_outside_the_kernels_does_not_but_another_span_does(tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    monkeypatch.setattr(kernel_cache, "__file__", str(tmp_path / "cpu" / "kernel_cache.py"))
    assert start_compiles()
    (tmp_path / "families.py").write_text("after")
    assert not start_compiles()
    monkeypatch.setattr(kernel_cache, "SPAN", 64)
    assert start_compiles()


def test_an_unwritable_cache_is_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()  # Even root cannot make a folder in a file.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with caplog.at_level(logging.WARNING):
        assert start_compiles()
    assert "cannot keep the compiled kernels" in caplog.text
