"""Both hubs behave alike. Their real clients run against a stand-in, in processes of their own."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path

import pytest

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.config import Config
from minisgl.core import StartupError
from tests.checkpoints import edit_json, write_checkpoint
from tests.hubs import COMMIT, MODEL, environment, running_hub
from tests.servers import PATIENCE, ROOT, Server

each_source = pytest.mark.parametrize("source", ["huggingface", "modelscope"])
UNWANTED = ("consolidated.safetensors", "pytorch_model.bin", "trainer_state.json", "original/config.json")
# The clients read their settings when they are imported. That is slow, so each opening is a fork after it.
OPEN = """
import json, os, sys, traceback
sys.modules["torch"] = None  # ModelScope would spend seconds on importing it; the servers below let it
import modelscope.hub.api, modelscope.hub.snapshot_download
import minisgl.checkpoint.hubs.huggingface_source
from minisgl.cli import parse_flags
from minisgl.core import StartupError
from minisgl.checkpoint.checkpoint import open_checkpoint

for line in sys.stdin:
    if not os.fork():
        try:
            print(open_checkpoint(parse_flags(json.loads(line))).folder, flush=True)
        except StartupError as error:
            print(error, flush=True)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.wait()
    print("end", flush=True)
"""


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("sharded"), max_shard_size="200KB")


@contextmanager
def hub_and_client(folder, home):
    with running_hub(folder) as hub:
        hub.home, hub.env = home, environment(hub.server_port, home)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", OPEN]
        with subprocess.Popen(command, cwd=ROOT, env=os.environ | hub.env, **pipes) as hub.client:
            yield hub


@pytest.fixture(scope="module")
def shared_hub(tmp_path_factory):
    with hub_and_client(None, tmp_path_factory.mktemp("home")) as hub:
        yield hub


@pytest.fixture
def hub(shared_hub, sharded, tmp_path):
    """With empty caches."""
    folder = shutil.copytree(sharded, tmp_path / "published")
    for name in UNWANTED:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    shared_hub.publish(folder)
    yield shared_hub
    for cache in shared_hub.home.iterdir():
        shutil.rmtree(cache)


def fetch(hub, source, *flags):
    """The model's folder, or the refusal."""
    hub.requests.clear()
    hub.sent.clear()
    print(json.dumps([MODEL, "--model-source", source, *flags]), file=hub.client.stdin, flush=True)
    [line] = takewhile(lambda line: line != "end\n", hub.client.stdout)
    return line.rstrip()


def only_line(model, source, env):
    with Server(model, "--model-source", source, env=env, wait=False) as server:
        assert server.process.wait(PATIENCE) == 1
        [line] = server.log.splitlines()
    assert line.startswith(f"minisgl: error: --model-path {model!r} is not a folder or a cached model")
    return line


def names(folder, pattern="*"):
    return {path.name for path in folder.glob(pattern)}


@each_source
def test_only_the_needed_files_come_and_the_weights_last(hub, sharded, source):
    fetched, shards = Path(fetch(hub, source)), names(sharded, "*.safetensors")
    assert sorted(hub.sent) == sorted(names(sharded))
    assert set(hub.sent[-len(shards) :]) == shards
    assert all((fetched / name).read_bytes() == (sharded / name).read_bytes() for name in names(sharded))


@each_source
def test_a_copy_is_completed_as_needed_and_then_used_without_the_hub(hub, sharded, source):
    shards = names(sharded, "*.safetensors")
    folder = fetch(hub, source, "--dummy-weight")
    assert set(hub.sent) == names(sharded) - shards
    assert (fetch(hub, source, "--dummy-weight"), hub.requests) == (folder, [])
    assert (fetch(hub, source), set(hub.sent)) == (folder, shards)
    assert (fetch(hub, source), hub.requests) == (folder, [])
    for name in (max(shards), "config.json"):
        Path(folder, name).resolve().unlink()
        assert (fetch(hub, source), hub.sent) == (folder, [name])


def test_a_server_starts_from_an_empty_cache_through_a_mirror(hub, sharded):
    hub.mirror, hub.withheld = True, {"trainer_state.json"}
    with Server(MODEL, "--num-pages", 64, "--graph", 0, env=hub.env) as server:
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "logit_bias": {97: 100}}
        reply = server.http.post("/v1/chat/completions", json=body).json()
    assert reply["choices"][0]["message"]["content"] == "aa"
    assert sorted(hub.sent) == sorted(names(sharded))


@pytest.mark.slow
def test_the_shell_starts_from_an_empty_cache_through_a_mirror(hub, sharded):
    hub.mirror, hub.withheld = True, {"trainer_state.json"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with Server(MODEL, "--shell", "--num-pages", 64, "--graph", 0, env=hub.env, wait=False, **pipes) as chat:
        reply, _ = chat.process.communicate(b"Hi\n", PATIENCE)
        assert (chat.process.returncode, bool(reply.strip())) == (0, True), chat.log
    assert sorted(hub.sent) == sorted(names(sharded))


def test_a_mirror_needs_no_api_and_shards_come_in_parallel(hub, sharded):
    hub.mirror, hub.has_api = True, False
    two_shards, both_asked_for = sorted(names(sharded, "*.safetensors"))[:2], threading.Barrier(2)
    hub.before_sending = lambda name: name in two_shards and both_asked_for.wait(PATIENCE)
    assert names(Path(fetch(hub, "huggingface"))) == names(sharded)
    assert sorted(hub.sent) == sorted(names(sharded))
    shutil.rmtree(hub.home / "huggingface")
    hub.withheld = set(hub.files())
    assert "has no such model" in fetch(hub, "huggingface")


def test_a_file_that_a_mirror_withholds_is_asked_for_again(hub, sharded):
    shard = max(names(sharded, "*.safetensors"))
    hub.mirror, hub.withheld = True, {"generation_config.json", shard}
    assert f"{shard} is missing" in fetch(hub, "huggingface")
    hub.withheld.remove(shard)
    folder = fetch(hub, "huggingface")
    hub.withheld.clear()
    assert (fetch(hub, "huggingface"), hub.sent) == (folder, ["generation_config.json"])


def test_all_files_are_of_one_commit_while_the_branch_moves(hub, sharded):
    def push(_):
        hub.older, hub.commit = {COMMIT: published}, "d" * 40

    published, hub.before_sending = hub.files(), push
    folder = Path(fetch(hub, "huggingface"))
    assert (folder.name, names(folder)) == (COMMIT, names(sharded))
    (folder / "chat_template.jinja").resolve().unlink()
    assert (fetch(hub, "huggingface"), hub.sent) == (str(folder), ["chat_template.jinja"])

    # A hub that no longer serves the cached commit gives the whole of its newest.
    (folder / "chat_template.jinja").resolve().unlink()
    hub.older, hub.before_sending = {}, lambda _: None
    folder = Path(fetch(hub, "huggingface"))
    assert (folder.name, names(folder)) == (hub.commit, names(sharded))


def test_a_working_copy_outlives_a_failed_download_of_its_successor(hub, monkeypatch):
    def files_until_a_shard_is_asked_for():
        hub.refusal = 403 if hub.requests[-1].endswith(".safetensors") else hub.refusal
        return published

    folder, published = fetch(hub, "huggingface"), hub.files()
    Path(folder, "chat_template.jinja").resolve().unlink()
    hub.commit = "d" * 40
    monkeypatch.setattr(hub, "files", files_until_a_shard_is_asked_for)
    assert "gated" in fetch(hub, "huggingface")
    assert fetch(hub, "huggingface") == folder


def test_a_file_that_one_mirror_lacks_is_fetched_from_another(hub):
    hub.mirror, hub.has_api, hub.withheld = True, False, {"generation_config.json"}
    folder = fetch(hub, "huggingface")
    with hub_and_client(hub.folder, hub.home) as other:
        assert (fetch(other, "huggingface"), other.sent) == (folder, ["generation_config.json"])


@each_source
def test_a_copy_without_optional_files_starts_offline_and_is_completed_online(hub, source):
    folder = fetch(hub, source)
    for name in ("chat_template.jinja", "generation_config.json", "tokenizer_config.json"):
        Path(folder, name).resolve().unlink()
        if name == "chat_template.jinja":
            hub.refusal = 503
            assert fetch(hub, source) == folder
            hub.refusal = None
        assert (fetch(hub, source), hub.sent) == (folder, [name])


@pytest.mark.parametrize(
    ("source", "mirror"), [("huggingface", False), ("huggingface", True), ("modelscope", False)]
)
def test_the_hub_is_asked_only_once_for_files_that_the_model_lacks(hub, source, mirror):
    hub.mirror, hub.has_api = mirror, not mirror
    for name in ("chat_template.jinja", "generation_config.json"):
        (hub.folder / name).unlink()
    folder = fetch(hub, source)
    assert (fetch(hub, source), hub.requests) == (folder, [])


@each_source
def test_a_complete_copy_from_another_program_needs_no_hub(hub, source):
    template = hub.folder / "chat_template.jinja"
    edit_json(hub.folder / "tokenizer_config.json", chat_template=template.read_text())
    template.unlink()
    folder = fetch(hub, source)
    for record in list(hub.home.rglob(".no_exist")):
        shutil.rmtree(record)
    assert (fetch(hub, source), hub.requests) == (folder, [])


@each_source
@pytest.mark.parametrize("fault", ["BertModel", "no tokenizer"])
def test_an_unusable_model_is_refused_before_its_weights(hub, source, fault):
    if fault == "BertModel":
        edit_json(hub.folder / "config.json", architectures=[fault])
    else:
        (hub.folder / "tokenizer.json").unlink()
    assert fault in fetch(hub, source)
    assert not [name for name in hub.sent if name.endswith(".safetensors")]


@each_source
def test_an_unknown_model_ends_with_one_line(hub, source):
    assert "has no such model" in only_line("acme/absent", source, hub.env)


@each_source
@pytest.mark.parametrize(("status", "words"), [(403, " login`"), (503, "failed: ")])
def test_a_hub_that_refuses_is_asked_once(hub, source, status, words):
    hub.refusal = status
    assert words in only_line(MODEL, source, hub.env)
    assert len([path for path in hub.requests if MODEL in path]) == 1


@each_source
def test_an_unreachable_hub_ends_with_one_line(tmp_path, source):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and never listening
        assert "refused" in only_line(MODEL, source, environment(closed.getsockname()[1], tmp_path))


@pytest.mark.slow
def test_a_model_from_modelscope_is_served(hub):
    with Server(MODEL, "--model-source", "modelscope", "--num-pages", 64, env=hub.env) as server:
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "logit_bias": {97: 100}}
        reply = server.http.post("/v1/chat/completions", json=body).json()
    assert (reply["model"], reply["choices"][0]["message"]["content"]) == (MODEL, "aa")


@pytest.fixture
def without_modelscope(monkeypatch):
    for name in ["modelscope", *(name for name in sys.modules if name.startswith("modelscope."))]:
        monkeypatch.setitem(sys.modules, name, None)


def test_a_missing_package_gives_the_install_command(without_modelscope):
    with pytest.raises(StartupError, match=r"--model-source modelscope needs .* pip install 'modelscope"):
        open_checkpoint(Config(MODEL, model_source="modelscope"))


def test_a_folder_needs_no_package(without_modelscope, sharded):
    assert open_checkpoint(Config(str(sharded), model_source="modelscope")).folder == str(sharded)


@pytest.mark.parametrize("path", ["/absent/model", "./absent", "../absent", "absent", "a/b/c", "a b/c"])
def test_a_wrong_path_is_not_taken_for_a_modelscope_id(without_modelscope, path):
    with pytest.raises(StartupError, match="neither a folder nor a ModelScope id"):
        open_checkpoint(Config(path, model_source="modelscope"))


def test_a_revision_is_fetched_into_the_download_folder_and_then_needs_no_hub(hub, tmp_path):
    older = "a" * 40
    hub.older[older] = hub.files() | {"generation_config.json": b'{"top_k": 7}'}
    flags = "--revision", older, "--download-dir", str(tmp_path / "cache")
    folder = Path(fetch(hub, "huggingface", *flags))
    assert folder.is_relative_to(tmp_path / "cache") and folder.name == older
    assert (folder / "generation_config.json").read_text() == '{"top_k": 7}'
    assert (fetch(hub, "huggingface", *flags), hub.requests) == (str(folder), [])
    assert "at the revision 'v9'" in fetch(hub, "huggingface", "--revision", "v9")


def test_modelscope_takes_the_revision_and_the_download_folder(hub, tmp_path):
    flags = "--revision", "master", "--download-dir", str(tmp_path / "cache")
    assert Path(folder := fetch(hub, "modelscope", *flags)).is_relative_to(tmp_path / "cache")
    assert (fetch(hub, "modelscope", *flags), hub.requests) == (folder, [])
    fetch(hub, "modelscope", "--revision", "v9", *flags[2:])
    assert any("Revision=v9" in request for request in hub.requests)


@each_source
def test_of_another_tokenizer_no_weights_come(hub, sharded, tmp_path, source):
    model = shutil.copytree(sharded, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    flags = "--model-path", str(model), "--tokenizer", MODEL
    hub.sent.clear()
    for _ in range(2):
        hub.requests.clear()
        print(json.dumps(["--model-source", source, *flags]), file=hub.client.stdin, flush=True)
        assert list(takewhile(lambda line: line != "end\n", hub.client.stdout)) == [f"{model}\n"]
    assert "tokenizer.json" in hub.sent and not any(name.endswith(".safetensors") for name in hub.sent)
    assert hub.requests == []


@pytest.mark.slow
@each_source
def test_modelopts_file_is_heeded_before_any_weights_come(hub, source):
    edit_json(hub.folder / "hf_quant_config.json", quantization={"quant_algo": "W4A8_AWQ"})
    hub.publish(hub.folder)
    assert "quant_algo 'W4A8_AWQ'" in fetch(hub, source)
    assert "hf_quant_config.json" in hub.sent and not any(name.endswith(".safetensors") for name in hub.sent)


@pytest.mark.slow
def test_a_dry_run_fetches_modelopts_file_though_the_config_is_cached(hub):
    edit_json(hub.folder / "hf_quant_config.json", quantization={"quant_algo": "W4A8_AWQ"})
    cache_config = f"import huggingface_hub as hub; hub.hf_hub_download({MODEL!r}, 'config.json')"
    run = partial(subprocess.run, cwd=ROOT, env=os.environ | hub.env, capture_output=True, text=True)
    run([sys.executable, "-c", cache_config], check=True)
    assert "quant_algo 'W4A8_AWQ'" in run([sys.executable, "-m", "minisgl", MODEL, "--dry-run"]).stderr
