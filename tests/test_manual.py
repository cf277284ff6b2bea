"""The manual's examples run, with a tiny model in the place of each that they name, and its links lead somewhere."""

import argparse
import ast
import asyncio
import re
import shlex
import shutil

import pytest
import torch

import runtime
from runtime.model import families
from tests.support import ROOT, TEMPLATE
from tests.test_http import serving

pytest_plugins = ["tests.commands"]

PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")] + sorted(ROOT.glob("docs/*.md"))
HUB_NAME = re.compile(r"\b(?:HuggingFaceTB|Qwen)/[\w.-]+")
# The commands of these pages take one process and any model, so they are run. All commands have their flags checked.
RUN_IN_FULL = ("README.md", "jobs.md", "quantisation.md", "speculation.md")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


def commands(page):
    """The words after `outrider`, in each command of a block and in each whole one within a sentence."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    lines += re.findall(r"`(outrider bench \w+ --[^`]*)`", page.read_text().replace("\\\n", ""))
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("outrider ")]


@pytest.fixture
def stand_ins(tiny, tmp_path, monkeypatch):
    """A working folder in which each hub name is a folder with the tiny model, whose template shows tools."""
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{% if tools %}{{ tools | tojson }}<tool_call>{% endif %}" + TEMPLATE)
    for name in {name for page in PAGES for name in HUB_NAME.findall(page.read_text())}:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(model)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "countries.csv").write_text("id,country\n1,France\n")
    monkeypatch.chdir(tmp_path)
    return model


def run_block(block, names):
    if awaitable := eval(compile(block, "the manual", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
        asyncio.run(awaitable)


@pages_with("python")
def test_python_examples(page, stand_ins, monkeypatch):
    if page.name == "models.md":  # Its example is an excerpt, so it must build what the source does.
        names = vars(families) | {"FAMILIES": {}}
        run_block(*blocks(page, "python"), names)
        assert names["FAMILIES"]["olmo3"].names == families.FAMILIES["olmo3"].names
    elif page.name == "http.md":
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        with serving(stand_ins) as server:
            (block,) = blocks(page, "python")
            run_block(block.replace("http://127.0.0.1:8000", server.address).replace('"smol"', '"tiny"'), {})
    else:
        given = {name: getattr(runtime, name) for name in runtime.__all__}
        given |= {"model": stand_ins, "prompts": ["a", "b", "c"], "messages": [{"role": "user", "content": "a"}]}
        given |= {"tenant_secret": "ann", "policy": {"model.norm.weight": torch.ones(64)}}
        for block in blocks(page, "python"):
            with runtime.LLM(stand_ins) as llm:
                run_block(block, given | {"llm": llm})


class Parsed(Exception):
    pass


@pages_with("sh")
def test_commands(page, stand_ins, command, monkeypatch):
    def parse_and_stop(*arguments, parse=argparse.ArgumentParser.parse_args):
        parse(*arguments)
        raise Parsed

    for name, *words in commands(page):
        if name == "generate" and page.name in RUN_IN_FULL and "DFlash" not in " ".join(words):
            done = command("runtime.generate", *words)
            assert done.returncode == 0, done.stderr
        elif "--help" not in words:
            module = f"bench.{words.pop(0)}" if name == "bench" else f"runtime.{name}"
            with monkeypatch.context() as patches, pytest.raises(Parsed):
                patches.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
                print(command(module, *words).stderr)


def anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)}


def test_links():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert not broken
