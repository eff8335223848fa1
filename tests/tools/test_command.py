"""`mtgrpo tools FILE`."""

import argparse
import json
import re

import pytest
from servers.launch import faulty, journal, server_file
from tokenizers import Tokenizer, models, pre_tokenizers

from mtgrpo_jax.cli import main
from mtgrpo_jax.cli import tools as command
from mtgrpo_jax.errors import UserError


@pytest.fixture
def tools(folder, capsys):
    def run(*flags):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        command.run(parser.parse_args([server_file(folder, faulty=faulty(folder)), *flags]))
        return capsys.readouterr().out

    return run


def test_the_list_gives_costs_and_says_what_is_withheld(tools, folder):
    listing = tools("--exclude", "note*")
    assert re.search(r"^add +faulty +~\d+ +\(read-only\) Adds two numbers", listing, re.M) and "estimate" in listing
    assert "faulty.notes is in tools.exclude" in listing and "faulty.send_message seems to post" in listing

    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))
    schemas = tools("--json")
    assert [json.loads(line)["function"]["name"] for line in schemas.splitlines()] == ["add", "echo", "note", "notes"]
    assert f"for {len(schemas.split())} tokens in every prompt." in tools("--model", str(folder))


def test_a_call_prints_what_the_model_would_read_but_drives_no_terminal(tools):
    assert tools("--call", "faulty.echo", '{"text": "th\\u00e9\\u001b[2J"}') == "thé\\x1b[2J\n"


def test_a_call_reaches_the_tool_that_it_names_though_the_model_is_not_offered_it(tools, folder):
    tools("--call", "send_message", '{"text": "hi"}', "--include", "send_message")
    assert [call["tool"] for call in journal(folder)] == ["send_message"]


def test_the_list_tells_what_a_run_would_ask_and_does_not_stop(folder, capsys):
    unmarked = json.dumps([{"name": "drop_table"}])
    assert main(["tools", server_file(folder, db=faulty(folder, "--tools", unmarked)), "--json"]) == 0
    printed = capsys.readouterr()
    assert "drop_table" not in printed.out
    assert printed.err.endswith("--config.tools.allow=db.drop_table --config.tools.stateful=db\n")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--call", "add", "{a: 1}"), "as JSON"),
        (("--call", "add", '{"a": "x", "b": 1}'), "A model would read: a and b must be whole"),
        (("--call", "echo", '{"text": "", "fault": "crash"}'), "status 11"),
        (("--model", "."), "Cannot load tokenizer.json"),
    ],
)
def test_failures_are_short_messages(tools, flags, words):
    with pytest.raises(UserError, match=words):
        tools(*flags)
