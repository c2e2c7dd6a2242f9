import io
import sys

from autoshard.report.console import progress_bar, show


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_escapes_are_spelled_out_and_markup_is_left_alone(capsys):
    show("[red]a[/b] :smile: \x1b[2J\x9b\r\n\tb")
    assert capsys.readouterr().out == "[red]a[/b] :smile: \\x1b[2J\\x9b\\x0d\n\tb\n"


def test_a_stream_that_lacks_a_character_still_gets_the_line():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    show("café", stream)
    assert stream.buffer.getvalue() == b"caf\\xe9\n"


def test_a_terminal_gets_a_bar_with_plain_lines_above_it(monkeypatch):
    terminal = Terminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal)
    with progress_bar(4) as update:
        update(3, "[bold]status")
        show("[/red] line")
    for text in ("3/4", "[bold]status", "[/red] line"):
        assert text in terminal.getvalue()


def test_a_pipe_gets_no_bar(capsys):
    with progress_bar(4) as update:
        update(3, "status")
    assert capsys.readouterr().out == ""
