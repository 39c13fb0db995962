import ast
import doctest
import graphlib
import importlib
import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxquant as jq
from tests.conftest import SMOKE

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "jaxquant").rglob("*.py"))

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on XLA")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_modules_import_each_other():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in SOURCES}
    graph = {
        module: {own for name in imports(path) for own in (name, name.rpartition(".")[0])}
        for module, path in paths.items()
    }
    graphlib.TopologicalSorter(graph).prepare()  # Raises with any cycle.


def test_no_private_jax_or_flax_module_is_used():
    names = [name for path in SOURCES for name in imports(path)]
    assert not [name for name in names if re.match(r"(jax|flax)\b.*\._", name)]


def test_pickles_name_public_objects_by_their_public_names():
    for name in jq.__all__:
        pickled = pickle.dumps(getattr(jq, name))
        assert b"jaxquant._" not in pickled
        assert pickle.loads(pickled) is getattr(jq, name)


def test_importing_the_package_loads_neither_nnx_nor_orbax():
    code = (
        "import sys, jaxquant; assert not {'flax.nnx', 'optax', 'orbax'} & sys.modules.keys(); "
        "jaxquant.nnx.quantize_model"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.slow
def test_pallas_is_loaded_by_the_first_product_even_inside_a_trace():
    code = """if True:
        import sys, jax, jaxquant as jq
        assert "jax.experimental.pallas" not in sys.modules
        x = jax.numpy.ones((32, 32))
        with jax.checking_leaks():
            y = jax.jit(lambda x: x @ jq.quantize(x, "int8"))(x)
        assert "jax.experimental.pallas" in sys.modules
        jq.testing.assert_product(y, x @ x)
    """
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.slow
def test_docstring_examples():
    # doctest's own search goes by `__module__`, and so would skip the methods of public classes.
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    for path in SOURCES:
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        names = vars(importlib.import_module(name)) | {"jax": jax, "jnp": jnp, "jq": jq, "nnx": nnx}
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                text, line = ast.get_docstring(node) or "", getattr(node, "lineno", 0)
                runner.run(parser.get_doctest(text, names, name, str(path), line))
    assert runner.tries > 100
    assert not runner.failures


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))],
    ids=lambda path: path.name,
)
def test_the_manuals_snippets_run_and_its_links_lead_somewhere(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = page.read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)), {"__name__": "manual"})
    assert "```py\n" not in text, "Mark it as python, so that it runs."
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", own).replace(" ", "-") for own in headings]


def test_the_smoke_tests_exist_and_touch_every_folder():
    for file, name in SMOKE.items():
        assert f"def {name}(" in (ROOT / "tests" / file).read_text()
    folders = {path.parent.name.lstrip("_") for path in ROOT.glob("jaxquant/*/__init__.py")}
    assert folders <= {file.partition("/")[0] for file in SMOKE}


def own_members(cls):
    """Yield the public methods and properties that `cls` adds. QTensor's base counts as its own."""
    ours = [cls, *cls.__bases__] if cls is jq.QTensor else [cls]
    foreign = [base for base in cls.__mro__ if base not in ours]
    for name in {name for base in ours for name in vars(base) if not name.startswith("_")}:
        member = getattr(cls, name)
        value = member.fget if isinstance(member, property) else member
        is_new = inspect.isroutine(value) and not any(hasattr(base, name) for base in foreign)
        if is_new and not value.__name__.startswith("_"):
            yield name, value


def test_every_public_name_in_the_reference_has_an_example():
    names = re.findall(r"^::: (\S+)", (ROOT / "docs/reference.md").read_text(), re.M)
    assert {f"jaxquant.{name}" for name in dir(jq) if name not in jq.__all__} <= set(names)
    public = {
        f"{module.__name__}.{name}": value
        for module in map(importlib.import_module, names)
        for name in module.__all__
        if callable(value := getattr(module, name))
    }
    members = {
        f"{name}.{attribute}": member
        for name, value in public.items()
        if isinstance(value, type)
        for attribute, member in own_members(value)
    }
    assert len(public) > 40
    assert {"jaxquant.QTensor.T", "jaxquant.Report.records"} <= members.keys()
    assert not [name for name, v in (public | members).items() if ">>>" not in (v.__doc__ or "")]
