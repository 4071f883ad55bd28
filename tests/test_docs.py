"""The manual names what exists, and leaves no flag or field out."""

import dataclasses
import re
import tomllib
from pathlib import Path

import pytest

from benchmarks.shapes import SHAPES, hf_config
from minisgl import SamplingParams
from minisgl.config import Config, flag_name
from minisgl.server.protocols.common.sampling_fields import UNSUPPORTED_SAMPLING
from tests.checkpoints import edit_json
from tests.worker.test_memory_plan import plan

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.+)", read(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_flag_tables_list_every_flag_and_no_other():
    flags = {
        name
        for field in dataclasses.fields(Config)
        for name in (flag_name(field.name), *field.metadata["flag"].aliases)
    }
    first_cells = re.findall(r"^\| (`--.*?) \|", read("docs/flags.md"), re.MULTILINE)
    assert set(re.findall(r"`(--[\w-]+)`", " ".join(first_cells))) == flags


def test_every_sampling_field_is_documented_or_listed_as_refused():
    fields = {field.name for field in dataclasses.fields(SamplingParams)} | UNSUPPORTED_SAMPLING.keys()
    assert {field for field in fields if f"`{field}`" not in read("docs/api.md")} == set()


@each_page
def test_relative_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_cited_source_paths_exist(page):
    cited = re.findall(r"`((?:minisgl|kernels|benchmarks|tests|docs|\.ci)/[\w./-]*)`", read(page))
    assert [path for path in cited if not (ROOT / path).exists()] == []


@each_page
def test_cited_benchmarks_exist(page):
    modules = re.findall(r"python -m (benchmarks[\w.]+\w)", read(page))
    assert [name for name in modules if not (ROOT / f"{name.replace('.', '/')}.py").exists()] == []


def test_the_readme_lists_every_page():
    table = read("README.md").partition("## Documentation")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []


def test_the_install_page_lists_every_extra_and_those_of_the_image():
    extras = tomllib.loads(read("pyproject.toml"))["project"]["optional-dependencies"].keys()
    page = read("docs/install.md")
    assert set(re.findall(r'^\| `pip install .*"\.\[([\w-]+)\]"`', page, re.MULTILINE)) == extras
    [in_image] = re.findall(r"^ARG EXTRAS=(.+)", read("Dockerfile"), re.MULTILINE)
    assert set(in_image.split(",")) <= extras and f"`{in_image}`" in page


def test_the_sample_of_a_plan_with_windows_is_current(tmp_path):
    edit_json(tmp_path / "config.json", **hf_config(SHAPES["gpt-oss-20b"]))
    [line] = re.findall(r"KV +(.+)", str(plan(tmp_path, "--gpu-memory-gib 80")))
    assert line in read("docs/production.md"), line


def test_the_fleet_is_sized_with_the_current_plan(tmp_path):
    edit_json(tmp_path / "config.json", **hf_config(SHAPES["qwen3-8b"]))
    capacity = plan(tmp_path, "--gpu-memory-gib 80").capacity
    words = f"plans about {round(capacity.num_pages * capacity.page_size, -3):,} tokens"
    assert words in read("docs/replicas.md"), words
