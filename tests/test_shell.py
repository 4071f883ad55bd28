"""The terminal chat, over a checkpoint whose replies are known in advance."""

import json
import os
import pty
import select
import signal
import subprocess

import pytest

from tests.server.scripted import write_scripted_checkpoint
from tests.servers import PATIENCE, Server, is_running, wait_until

# The prompt is the last message alone. For "show", the template raises the conversation that it was given.
TEMPLATE = (
    "{{ raise_exception(messages[:-1] | map(attribute='content') | list | tojson) "
    "if messages[-1].content == 'show' }}{{ messages[-1].content }}"
)
ROOMY = ("--max-seq-len-override", 2**19, "--num-pages", 2**19)  # a reply that won't end by itself


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    folder = write_scripted_checkpoint(tmp_path_factory.mktemp("scripted"))
    return lambda *flags, **options: Server(
        folder, "--shell", "--chat-template", TEMPLATE, *flags, wait=False, **options
    )


def conversations_shown(log):
    lines = (line for line in log.splitlines() if "refused the messages" in line)
    return [json.loads(line[line.index("[") : line.rindex("]") + 1]) for line in lines]


def test_a_piped_chat(shell):
    lines = ["\ufeffgood", "", "é1", "show", "/reset", "5", "show", "x" * 40, "3", "/exit", "good"]
    with shell("--num-pages", 16, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as chat:
        replies, _ = chat.process.communicate("\r\n".join(lines).encode(), PATIENCE)
        assert chat.process.returncode == 0
        # The tokenizer puts ▁ before a prompt, and the template has no BOS.
        assert replies.decode().splitlines() == [" day", "a🦊b", "[H", "3" * 14]  # without the escape
        assert conversations_shown(chat.log) == [["good", " day", "é1", "a🦊b"], ["5", "\x1b[H"]]
        assert "Not sent: the conversation has 41 tokens" in chat.log
        assert "The context is full" in chat.log


def test_ctrl_c_stops_only_the_reply_and_the_end_of_the_input_leaves(shell):
    with shell(*ROOMY, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as chat:
        chat.process.stdin.write(b"3\n")
        assert chat.process.stdout.read(1) == b"3"
        children = chat.children()
        os.killpg(chat.process.pid, signal.SIGINT)
        rest, _ = chat.process.communicate(b"good", PATIENCE)
        assert rest.lstrip(b"3") == b"\n day\n"
        assert chat.process.returncode == 0
        assert not any(map(is_running, children))


def test_a_reader_that_leaves_ends_the_chat_quietly(shell):
    with shell(*ROOMY, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as chat, chat.process.stdin:
        chat.process.stdin.write(b"3\n")
        assert chat.process.stdout.read(1) == b"3"
        chat.process.stdout.close()  # as `| head -c 1` does
        assert chat.process.wait(PATIENCE) == 0
        assert "BrokenPipeError" not in chat.log


def test_a_chat_on_a_terminal(shell):
    ours, theirs = pty.openpty()
    screen = bytearray()

    def watch():
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return screen

    environment = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with (
        open(ours, "rb"),
        open(theirs, "rb"),
        shell("--num-pages", 64, stdin=theirs, stdout=theirs, env=environment) as chat,
    ):
        wait_until(lambda: b">" in watch(), "the prompt")
        # Ctrl-C drops a line, a terminal that isn't set to UTF-8 sends an é, and Ctrl-D leaves.
        os.write(ours, b"dropped\x03\xe9 good\rshow\r\x04")
        wait_until(lambda: watch() and chat.process.poll() is not None, "the exit")
        assert chat.process.returncode == 0, chat.log
        assert b" day\r\n" in watch()
        assert conversations_shown(chat.log) == [["\ufffd good", " day"]]
