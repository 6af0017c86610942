import argparse
import shlex

import pytest

from keras_resnet.cli import make_parser
from keras_resnet.cli.help import EXAMPLES
from keras_resnet.cli.options import given, print_table
from keras_resnet.config.search import SearchSettings


def commands(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from commands(command)


def help_of(command, capsys):
    with pytest.raises(SystemExit):
        make_parser().parse_args([command, "--help"])
    return capsys.readouterr().out


def test_every_command_has_examples_that_parse():
    parser = make_parser()
    for command in (each.prog.removeprefix(parser.prog).strip() for each in commands(parser)):
        for example in EXAMPLES[command]:
            arguments = parser.parse_args(shlex.split(example))
            assert example.startswith(command)
            if arguments.verb in ("train", "tune"):
                SearchSettings.of(given(arguments, SearchSettings))


def test_every_flag_is_explained():
    for command in commands(make_parser()):
        assert command.format_help().startswith(f"Usage: {command.prog} ")
        assert not [action.dest for action in command._actions if action.option_strings and not action.help]


def test_common_flags_come_first_with_placeholders_and_defaults(capsys):
    text = " ".join(help_of("tune", capsys).split())
    assert text.startswith("Usage: keras-resnet tune --out DIR [options] DATA")
    parts = ("--depths N,...", "--size PIXELS", "Search:", "--time-budget MINUTES", "Data:", "Network:", "Examples:")
    assert sorted(parts, key=text.index) == list(parts)
    assert "are repeated (default: 3)" in text and "(default: 15%," in text


@pytest.mark.parametrize("terminal", [False, True])
def test_names_in_a_table_stay_text_and_whole(terminal, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("COLUMNS", "20")
    names = ["[red]a[/red]", "[/x]", ":smile:", "x" * 200]
    print_table(("[b]class", "images"), [*((name, 5) for name in names), ("\x1b[2J", 1000)])
    text = capsys.readouterr().out
    assert all(name in text for name in [*names, "[b]class", "\\x1b[2J"]) and "\x1b[2J" not in text
    assert [line[-4:] for line in text.splitlines()[-2:]] == ["   5", "1000"]


def test_a_wide_table_goes_on_below_in_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "30")
    print_table(("trial", "95% interval", "parameters"), [("d8-A", "93.5% to 98.4%", "75,002")])
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line.startswith("d8-A")]
    assert rows == ["d8-A 93.5% to 98.4%", "d8-A 75,002"]
