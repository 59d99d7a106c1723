"""Only `internals.py` may use a private part of torch or Triton, apart from one call in device code."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
INTERNALS = ROOT / "kernels/autotune_kernels/internals.py"

PRIVATE = re.compile(r"(torch|triton)(\.\w+)*\._[A-Za-z]|triton\.(backends|compiler|runtime)\.")
# Baselines and engines' kernels have no other name.
ALLOWED = ("torch._scaled_mm", "torch.ops._C", "triton.runtime.KernelInterface")
# Of tensors and modules. A module may use its own.
ATTRIBUTES = {
    "_version",
    "_base",
    "_schema",
    "_make_wrapper_subclass",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_modules",
    "_parameters",
    "_buffers",
    "_keep_alive",
}


def private_uses(source):
    nodes = list(ast.walk(ast.parse(source)))
    imported, names = {}, []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [prefix + alias.name for alias in node.names]
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    found = []
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            names.append(f"{imported.get(first, first)}.{rest}")
            if node.attr in ATTRIBUTES and ast.unparse(node.value) != "self":
                found.append(ast.unparse(node))
    return found + [name for name in names if PRIVATE.match(name) and not name.startswith(ALLOWED)]


def test_no_other_source_file_uses_one():
    paths = [path for folder in ("autotune", "kernels", "db") for path in (ROOT / folder).rglob("*.py")]
    found = {path: uses for path in paths if (uses := private_uses(path.read_bytes()))}
    assert found.pop(INTERNALS)
    assert found == {INTERNALS.parent / "gpu/versions.py": ["buffer._keep_alive"]}


@pytest.mark.parametrize(
    "source",
    [
        "import torch\ntorch._C._cuda_getDevice()",
        "import torch as t\nt._dynamo.reset()",
        "from torch._subclasses.fake_tensor import is_fake",
        "from torch.nn.modules.module import _global_forward_hooks",
        "from torch import nn\nnn.modules.module._global_forward_hooks",
        "weight._version",
        "layer._forward_hooks",
        "from triton.backends.compiler import GPUTarget",
        "import triton\ntriton.runtime.driver.set_active(None)",
    ],
)
def test_each_kind_of_use_is_found(source):
    assert private_uses(source)


def test_internals_imports_without_triton():
    code = "import sys; sys.modules['triton'] = None; import autotune_kernels.internals, autotune.ops"
    subprocess.run([sys.executable, "-c", code], check=True)
