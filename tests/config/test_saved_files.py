"""Configs as editors save them, and as they come out of a web page or a word processor."""

import pytest

from longrein.config.loading import read_table
from longrein.types.errors import LongreinError

CONFIG = '[harness]\nstdin = """\nTâche:\n{prompt}"""\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_byte_order_mark_and_windows_line_ends_change_nothing(tmp_path, encoding, newline):
    (tmp_path / "run.toml").write_text(CONFIG, encoding=encoding, newline=newline)
    assert read_table(tmp_path / "run.toml") == {"harness": {"stdin": "Tâche:\n{prompt}"}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CONFIG.encode("cp1252"), "line 3: this is not UTF-8. Save the config file as UTF-8"),
        (CONFIG.encode("utf-16"), "line 1: this is not UTF-8"),
        ("seed = 1\nsteps =\N{NO-BREAK SPACE}2".encode(), r"line 2, column 8\)\. It has a NO-BREAK SPACE"),
        ("model = \N{LEFT DOUBLE QUOTATION MARK}a".encode(), "It has a LEFT DOUBLE QUOTATION MARK"),
        (b"steps =\nseed = 1", r"line 1, column 8\)\.$"),
    ],
)
def test_a_config_that_cannot_be_read_is_refused_with_the_place_and_the_cause(tmp_path, content, message):
    (tmp_path / "run.toml").write_bytes(content)
    with pytest.raises(LongreinError, match=message):
        read_table(tmp_path / "run.toml")
