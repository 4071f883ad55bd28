"""Layers of different sizes in one pool. Copying a layer's KV heads changes its size, and not its output."""

import dataclasses
import shutil

import pytest
import torch
from msgspec.structs import replace

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.plan import PageWrite
from minisgl.distributed.group import Group
from minisgl.engine.engine import Engine
from minisgl.worker.memory.dry_run import plan_without_loading
from minisgl.worker.memory.kv_layout import KVLayout
from minisgl.worker.worker import Worker
from minisgl_kernels.attention.rows import kv_indices_of
from tests import reference
from tests.checkpoints import edit_tensors, write_checkpoint
from tests.reference import errors_against_float32, random_prompts, run_and_record
from tests.worker.test_tuned_path import replayed  # noqa: F401

HEAD = 16
WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
SIZES = WINDOWS | {"num_hidden_layers": 3, "num_attention_heads": 6, "num_key_value_heads": 1}
FLAGS = {"dtype": "float32", "device": "cpu", "page_size": 4, "max_running_requests": 4}
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("layout"), "qwen2", hidden_size=6 * HEAD, **SIZES)


def with_layers(checkpoint, *layers):
    """Each of `layers` has changes to the first layer's attention."""
    first = checkpoint.spec.layers[0]
    changed = tuple(replace(first, mixer=replace(first.mixer, **changes)) for changes in layers)
    return replace(checkpoint, spec=replace(checkpoint.spec, layers=changed))


def full(heads, **more):
    return {"num_kv_heads": heads, **more}


def sliding(heads, **more):
    return full(heads, window=9, **more)


@pytest.fixture
def widened(folder, tmp_path, monkeypatch):
    """Makes a copy of the model with more KV heads, which `run_and_record` runs in a cache full of NaN."""
    allocate = KVLayout.allocate

    def allocate_nan(layout, mixers, *rest):
        allocate(layout, mixers, *rest)
        for tensor in (tensor for mixer in mixers for tensor in mixer.cache.values()):
            tensor.fill_(torch.nan)

    def widen(in_full, in_sliding):
        def copied(name, tensor):
            if "k_proj" not in name and "v_proj" not in name:
                return tensor
            return torch.cat([tensor] * (in_full if ".0." in name else in_sliding))

        def opened(config):
            return with_layers(open_checkpoint(config), full(in_full), *[sliding(in_sliding)] * 2)

        copy = shutil.copytree(folder, tmp_path / "wide")
        edit_tensors(copy, lambda tensors: {name: copied(name, one) for name, one in tensors.items()})
        monkeypatch.setattr(reference, "open_checkpoint", opened)
        monkeypatch.setattr(KVLayout, "allocate", allocate_nan)
        return str(copy)

    return widen


@pytest.mark.parametrize(
    ("heads", "flags"),
    [
        ((1, 2), {}),
        ((3, 2), {"deterministic": True}),
        pytest.param((6, 1), {}, marks=SLOW),
        pytest.param((2, 3), {"speculative_algorithm": "ngram"}, marks=SLOW),
    ],
)
def test_pages_pass_between_layers_of_different_sizes(folder, widened, monkeypatch, heads, flags):
    engines = []
    monkeypatch.setattr(reference, "Engine", lambda *given: engines.append(Engine(*given)) or engines[0])
    config = Config(widened(*heads), num_pages=16, max_prefill_length=12, **FLAGS | flags)
    prompts = random_prompts([3, 21, 5, 19, 4, 23], shared=16)
    assert errors_against_float32(folder, prompts, *run_and_record(config, prompts, [30] * 6))[0] < 1e-5
    totals = engines[0].scheduler.totals
    assert totals.preemptions and totals.cached_tokens


@SLOW
@pytest.mark.skipif(torch.cuda.is_available(), reason="it is the interpreter's")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows hold anything
@pytest.mark.parametrize("heads", [(1, 2), (3, 2)])
def test_padded_steps_and_cascade_attention_read_them(folder, widened, replayed, heads):  # noqa: F811
    config = Config(widened(*heads), "float32", num_pages=256, max_running_requests=4, max_prefill_length=40)
    prompts = random_prompts([3, 70, 9, 67], shared=64)
    assert errors_against_float32(folder, prompts, *run_and_record(config, prompts, [8, 3, 2, 2]))[0] < 1e-5
    assert any(size.shares_prefixes and plan.shared_prefixes for size, plan in replayed)
    assert any(size.tokens > sum(plan.counts) > 0 for size, plan in replayed)


def start(folder, layers, **flags):
    if "speculative_algorithm" in flags:
        flags["speculative_draft_model_path"] = str(folder)
    config = Config(str(folder), dummy_weight=True, num_pages=3, **FLAGS | flags)
    checkpoint = with_layers(open_checkpoint(config), *layers)
    if config.speculative_algorithm:
        checkpoint = replace(checkpoint, draft=with_layers(checkpoint, sliding(1), full(3)))
    return Worker(config, checkpoint, Group())


@pytest.mark.parametrize(
    ("layers", "flags"),
    [
        ([sliding(2)] * 5 + [full(1)], {}),
        ([sliding(1), full(3), sliding(1), full(2)], {"kv_cache_dtype": "fp8"}),
        ([sliding(1)] * 11 + [full(1)] * 2, {}),
        ([sliding(2), full(1)], {"speculative_algorithm": "draft"}),
    ],
)
@torch.inference_mode()
def test_no_two_tensors_overlap_and_the_plan_counts_every_byte(folder, layers, flags):
    worker = start(folder, layers, **flags)
    capacity, tables = worker.capacity, worker.tables
    count = len(capacity.windows)
    pages = [list(range(table, capacity.pool_size, count))[::-1] for table in range(count)]
    tables.write_pages([PageWrite(table, 0, 0, own[:1]) for table, own in enumerate(pages)])
    for table, own in enumerate(pages):
        tables.write_pages([PageWrite(table, 0, 1, own[1:])])
    positions, written, storages = torch.arange(3 * 4), [], {}
    for runner in filter(None, (worker.runner, worker.speculator and worker.speculator.drafter.runner)):
        for group in runner.setup.kv.groups:
            own, spare = (
                kv_indices_of(tables.page_tables[group.table], slot, positions, 4).long()
                for slot in (0, tables.spare_slot)
            )
            for cache in (one for layer in group.layers for one in runner.model.mixers[layer].cache.values()):
                assert cache.is_contiguous()
                storages[cache.untyped_storage().data_ptr()] = cache.untyped_storage().nbytes()
                written.append((tokens := cache.flatten(0, 1).view(torch.uint8), own))
                tokens[own], tokens[spare] = len(written), 0
    assert all((tokens[own] == mark).all() for mark, (tokens, own) in enumerate(written, 1))
    # The plan counts a spare page for each table, where the tables share one.
    spare_pages = worker.memory.parts["KV"] * (count - 1) // (capacity.pool_size + count)
    assert sum(storages.values()) == worker.memory.parts["KV"] - spare_pages


def test_a_dry_run_counts_padding_and_each_ranks_own_sizes(folder):
    config = Config(str(folder), dry_run=True, num_pages=9, **FLAGS)
    checkpoint, head_bytes = open_checkpoint(config), (9 + 1) * 4 * 2 * HEAD * 4
    padded = plan_without_loading(config, with_layers(checkpoint, *[sliding(1)] * 29, *[full(1)] * 5).spec)
    assert padded.capacity.windows == (9,) * 6 + (None,)
    assert padded.parts["KV"] == 35 * head_bytes and "for 36 tokens" in str(padded)
    assert "3% is padding" in str(padded)
    spec = with_layers(checkpoint, *[sliding(2)] * 4, *[full(1)] * 2).spec
    for ranks, heads, tables in ((1, 10, 5), (2, 6, 3)):
        plan = plan_without_loading(dataclasses.replace(config, tensor_parallel_size=ranks), spec)
        assert (plan.parts["KV"], len(plan.capacity.windows)) == (heads * head_bytes, tables)
        assert "padding" not in str(plan)


def test_a_layer_that_shares_kv_gets_its_sources_cache_and_takes_no_memory(folder):
    own = [sliding(1), sliding(1), full(2)]
    worker = start(folder, [*own, sliding(1, kv_from=1), full(2, kv_from=2), sliding(1, kv_from=1)])
    mixers, groups = worker.runner.model.mixers, worker.runner.setup.kv.groups
    assert mixers[3].cache is mixers[5].cache is mixers[1].cache and mixers[4].cache is mixers[2].cache
    assert [group.layers for group in groups] == [[0, 1, 3, 5], [2, 4]]
    assert worker.memory.parts["KV"] == start(folder, own).memory.parts["KV"]


@pytest.mark.parametrize("second", [full(1, kv_from=0), sliding(2, kv_from=0), sliding(1, kv_from=2)])
def test_sharing_the_kv_of_an_unlike_or_later_layer_is_refused(folder, second):
    with pytest.raises(StartupError, match="layer 1 can't share the KV of layer"):
        start(folder, [sliding(1), second, sliding(1)])
