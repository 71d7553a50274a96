"""What importing does, what a release has promised to keep, and the tables of patches."""

import ast
import inspect
import subprocess
import sys
from types import SimpleNamespace

import pytest

import vlm_data_plugin
from tests.support.installs import ROOT
from vlm_data_plugin import StreamError
from vlm_data_plugin.patching import Patch, PatchTable

PACKAGE = ROOT / "vlm_data_plugin"

# As version 0.1.0 has them. More may follow, with defaults.
RELEASED = {
    "BadRow": "reason detail media tokens",
    "ChatEncoder": "processor max_length",
    "Config": "",
    "Encoded": "tokens has_labels load",
    "Encoder": "",
    "LazyDataset": "parts encoder config seed shuffle strategy weights",
    "Row": "messages media",
    "StreamError": None,
    "attach": "trainer workers peers",
    "chat_messages": "row image_paths",
    "open_dataset": "data encoder shares shuffle seed media_dir convert config",
    "scan": "dataset function workers",
}


def parameters_of(name):
    """From the source, since some of these need a trainer to be imported."""
    tree = ast.parse((PACKAGE / f"{vlm_data_plugin._MODULES[name].replace('.', '/')}.py").read_text())
    (node,) = [node for node in tree.body if getattr(node, "name", None) == name]
    if name == "ChatEncoder":
        node = next(member for member in node.body if getattr(member, "name", None) == "__init__")
    if isinstance(node, ast.FunctionDef):
        return [each.arg for each in (*node.args.args, *node.args.kwonlyargs) if each.arg != "self"]
    return list(inspect.signature(getattr(vlm_data_plugin, name)).parameters)


@pytest.mark.parametrize(("name", "parameters"), RELEASED.items())
def test_a_released_name_keeps_its_arguments(name, parameters):
    assert name in vlm_data_plugin.__all__
    if parameters:
        assert parameters_of(name)[: len(parameters.split())] == parameters.split()


def test_what_every_run_loads_stays_light():
    script = """
import sys
before = set(sys.modules)
import vlm_data_plugin.hosts.llamafactory.activation, vlm_data_plugin.hosts.llamafactory.hook
import vlm_data_plugin.hosts.swift.hook
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
print(*(name for name in sys.modules if name.startswith("vlm_data_plugin.")))
"""
    libraries, ours = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).splitlines()
    assert set(libraries.split()) <= {"vlm_data_plugin"}
    names = {name.rpartition(".")[2] for name in ours.split()}
    assert names == {
        "hosts",
        "llamafactory",
        "swift",
        "hook",
        "import_hook",
        "activation",
        "flags",
        "patches",
        "patching",
        "errors",
    }


def imports_of(path):
    nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    return {alias.name: node.module for node in nodes for alias in node.names}


@pytest.mark.parametrize("host", ["llamafactory", "swift"])
def test_the_stock_side_of_a_comparison_uses_none_of_our_readers(host):
    used, waiting = set(), [f"vlm_data_plugin.hosts.{host}.stock"]
    while waiting:
        module = waiting.pop()
        if module.startswith("vlm_data_plugin.") and module not in used:
            used.add(module)
            path = ROOT / f"{module.replace('.', '/')}.py"
            found = imports_of(path) if path.exists() else {}
            waiting += found.values()
    assert "vlm_data_plugin.hosts.stock" in used
    assert [module for module in used if module.split(".")[1] in ("sources", "storage", "media")] == []


class Patches(PatchTable):
    PRESENT = Patch("json", "dumps", "It is there.")
    MOVED = Patch("json", "dump_all", "It is not.")
    OPTIONAL = Patch("json.nowhere", "dumps", "Its module is not.", is_optional=True)
    OLD = Patch("json", "dump_all", "It was.", versions="<1")

    @classmethod
    def library(cls):
        return "pytest"


def test_a_patch_applies_to_its_versions_and_refuses_code_that_has_moved():
    host = SimpleNamespace(dumps=str)
    with Patches.PRESENT.wrapped(lambda stock, value: stock(value) + "!", on=host):
        assert host.dumps(1) == "1!"
    assert host.dumps is str
    Patches.OPTIONAL.wrap(print)
    Patches.OLD.wrap(print, on=host)
    assert vars(host) == {"dumps": str}
    with pytest.raises(StreamError, match=r"This version of pytest is not supported: it has no json\.dump_all"):
        Patches.MOVED.wrap(print)


def test_every_row_of_a_table_is_used():
    source = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    for table in PACKAGE.rglob("patches.py"):
        (node,) = [node for node in ast.parse(table.read_text()).body if isinstance(node, ast.ClassDef)]
        rows = [row.targets[0].id for row in node.body if isinstance(row, ast.Assign)]
        assert rows
        assert [row for row in rows if f"{node.name}.{row}" not in source] == []
