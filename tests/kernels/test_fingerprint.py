"""What changes a family's hash: first in small packages, then in an edited copy of the real one."""

import json
import os
import py_compile
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from textwrap import dedent

import pytest

import autotune_kernels
from autotune_kernels.fingerprint import hash_plan, kernel_hash
from autotune_kernels.fingerprint.modules import SourceTree
from autotune_kernels.fingerprint.tokens import Reader
from autotune_kernels.registry import BUILT_IN

EXAMPLE = Path(__file__).parents[2] / "examples/own_kernel/own_kernel"


@pytest.fixture
def hash_of(tmp_path):
    """The hash of `Plan` in a package `pkg` with these modules. Two underscores stand for a folder."""

    def compute(kernel="Plan = f(1)", head="from pkg.piece import f", release="", compiled=(), **modules):
        root = Path(tempfile.mkdtemp(dir=tmp_path))
        files = {"init": "", "piece": "def f(x): return x", "kernel": f"{head}\n{dedent(kernel)}", **modules}
        for name, source in files.items():
            path = root / "pkg" / f"{name.replace('__', '/').replace('init', '__init__')}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(source)
            if name in compiled:
                py_compile.compile(path, path.with_suffix(".pyc"))
                path.unlink()
        return hash_plan("pkg.kernel:Plan", Reader(SourceTree({"pkg"}, [str(root)])), release)

    return compute


def test_comments_docstrings_and_layout_do_not_count(hash_of):
    reworded = hash_of("# why\nPlan = f(\n    1,\n)", piece='def f(x):\n    """Doc."""\n    return x')
    assert reworded == hash_of()


def test_code_counts_in_the_kernel_and_in_what_it_imports(hash_of):
    assert len({hash_of(), hash_of("Plan = f(2)"), hash_of(piece="def f(x): return -x")}) == 3


def test_each_family_has_its_own():
    assert len({kernel_hash(kernel) for kernel in BUILT_IN}) == len(BUILT_IN)


@pytest.mark.parametrize(
    ("head", "body", "modules"),
    [
        ("from pkg.piece import f as g", "return g(1)", {}),
        ("import pkg.piece", "return pkg.piece.f(1)", {}),
        ("import pkg.piece as p", "return p.f(1)", {}),
        ("from pkg import piece", "return piece.f(1)", {"init": "from pkg import piece"}),
        ("from . import piece", "return piece.f(1)", {}),
        ("from .piece import *", "return f(1)", {}),
        ("from pkg import h", "return h(1)", {"init": "from .piece import f as h"}),
        ("from pkg import piece", "return piece(1)", {"init": "from .piece import f as piece"}),
        ("from .sub.all import *", "return f(1)", {"sub__all": "from ..piece import *\nfrom .all import *"}),
        ("from pkg import piece\ng = piece.f", "return g(1)", {}),
        ("", "from .piece import f; return f(1)", {}),
        ("", "import pkg.piece; return pkg.piece.f(1)", {}),
    ],
)
def test_every_form_of_import_leads_to_the_same_definition(hash_of, head, body, modules):
    kernel = f"def Plan(): {body}"
    assert hash_of(kernel, head, **modules) == hash_of("def Plan(): return f(1)")
    assert hash_of(kernel, head, **modules) != hash_of(kernel, head, piece="def f(x): return -x", **modules)


HEAD = "import os, typing, torch, triton, triton.language as tl\nfrom pkg import piece\nConst = tl.constexpr"


def versions(source):
    """Two versions of some code. `<a|b>` is `a` in the first and `b` in the second."""
    return [re.sub(r"<([^<>|]*)\|([^<>|]*)>", rf"\{side}", source) for side in (1, 2)]


@pytest.mark.parametrize(
    "source",
    [
        "<A|B> = 1\ndef <g|h>(): return <A|B>\nPlan = <g|h>()",
        "A = 1\nUNUSED = <1|2>\ndef Plan(): return A",
        "A = <1|2>\ndef Plan(A): return A",
        "def Plan(x):\n <a|b> = x\n return [<i|j> + <a|b> for <i|j> in x]",
        "def Plan(x<|: torch.Tensor>) -> <int|None>:\n y<|: int> = x\n return y",
        "@triton.jit\ndef Plan(x<|: tl.tensor>): pass",
        "def Plan(): raise ValueError('<no|never>')",
        "class Plan:\n def __call__(self): return 1\n def unused(self): return <1|2>",
        "class Plan:\n def <a|b>(s): s.<b|a>()\n def <b|a>(s): s.<a|b>()\n def __call__(s): s.a()",
        "class Spec:\n size = 1\n def guess(self): return <1|2>\ndef Plan(): return Spec.size",
        "def Plan(): pass\nif __name__ == '__main__': print(<1|2>)",
        "T = {}\nT['a'] = <1|2>\ndef Plan(): pass",
        "T = {}\nR = T.setdefault('a', <1|2>)\ndef Plan(): pass",
        "def double(x): return 2 * x\nUNUSED = double(<1|2>)\ndef Plan(): pass",
        "class C:\n def __init__(self, x): self.x = x\nUNUSED = C(<1|2>)\ndef Plan(): return C",
        "class A: pass\nclass Unused(A):\n size = <1|2>\ndef Plan(): return A",
    ],
)
def test_these_edits_do_not_count(hash_of, source):
    first, second = versions(source)
    assert first != second
    assert hash_of(first, HEAD) == hash_of(second, HEAD)


@pytest.mark.parametrize(
    "source",
    [
        "def Plan(x<|: tl.constexpr>): pass",
        "def Plan(x<|: Const>): pass",
        "def Plan(x<|: 'tl.constexpr'>): pass",
        "def Plan():\n X<|: tl.constexpr> = 1",
        "@triton.jit\ndef Plan(x: tl.<int32|int64>): pass",
        "@triton.jit(<|do_not_specialize=['m']>)\ndef Plan(m): pass",
        "from triton.language import <minimum|maximum> as pick\ndef Plan(): pick()",
        "def Plan(x):\n a = x\n b = -x\n return <a|b>",
        "def Plan(<a, b|b, a>): return a",
        "A = 1\nB = 2\ndef Plan(): return A - B, <A|B>",
        "A = <1|2>\ndef Plan(A=A): return A",
        "A = <1|2>\ndef Plan(): return [A for A in A]",
        "A = <1|2>\ndef Plan():\n [A for A in ()]\n return A",
        "A = <1|2>\ndef Plan():\n global A\n A += 1",
        "A = <1|2>\nclass Plan:\n A = A\n def __call__(self): return self.A",
        "A = <1|2>\nclass Plan:\n A = 0\n def __call__(self): return A",
        "A = 1\nA += <1|2>\ndef Plan(): return A",
        "T = {}\nT['a'] = <1|2>\ndef Plan(): return T",
        "T = {}\nT.update(a=<1|2>)\ndef Plan(): return T",
        "T = []\ndef add(f): T.append(f)\n@add\ndef g(): return <1|2>\ndef Plan(): return T",
        "T = {}\ndef put(v): T[1] = v\ndef via(v): return put(v)\nSMALL = via(<1|2>)\ndef Plan(): return T",
        "A = 0\ndef init():\n global A\n A = <1|2>\n_ok = init()\ndef Plan(): return A",
        "class R:\n def set(self, v): self.v = v\nT = R()\n_ = T.set(<1|2>)\ndef Plan(): return T.v",
        "T = {}\nR = T.setdefault('a', <1|2>)\ndef Plan(): return T",
        "T = {}\nP = T\nP['a'] = <1|2>\ndef Plan(): return T",
        "T = P = {}\nP.update(a=<1|2>)\ndef Plan(): return T",
        "T = {'a': []}\nP = T['a']\nP += [<1|2>]\ndef Plan(): return T",
        "T = []\nclass B:\n def __init_subclass__(c): T.append(c)\nclass A(B):\n x = <1|2>\nPlan = lambda: T",
        "class Options:\n warps = <1|2>\ndef Plan(): return dict(vars(Options))",
        "class Options:\n warps = <1|2>\ndef Plan(): return dict(Options.__dict__)",
        "os.environ['A'] = '<1|2>'\ndef Plan(): pass",
        "try:\n from x import g\nexcept ImportError:\n def g(): return <1|2>\ndef Plan(): g()",
        "def Plan():\n try:\n  from x import g\n except ImportError:\n  from <y|z> import g\n g()",
        "class Base:\n def size(s): return <1|2>\nclass Plan(Base):\n def __call__(s): s.size()",
        "class Plan:\n def size(s): return <1|2>\n def __call__(s): getattr(s, 'size')()",
        "class Plan:\n def size(s): return <1|2>\n def __call__(s, name): getattr(s, name)()",
        "class A(torch.nn.Module): pass\nclass Plan(A):\n def forward(s): return <1|2>",
        "class Plan(typing.NamedTuple):\n <a|b>: int\n <b|a>: int",
        "A = <1|2>\ndef Plan(name): return globals()[name]",
        "def Plan():\n <a|b> = 1\n return locals()",
    ],
)
def test_these_edits_count(hash_of, source):
    first, second = versions(source)
    assert hash_of(first, HEAD) != hash_of(second, HEAD)


@pytest.mark.parametrize(
    "use", ["@add\ndef g(): return {}", "class A(Base):\n x = {}", "class A(metaclass=Meta):\n x = {}"]
)
def test_what_a_sibling_module_registers_counts(hash_of, use):
    piece = """
        T = []
        def add(f): T.append(f)
        class Meta(type):
            def __init__(cls, *rest): add(cls)
        class Base(metaclass=Meta): pass
    """
    kernel = f"{use}\ndef Plan(): return T"
    first, second = (hash_of(kernel.format(v), "from .piece import *", piece=dedent(piece)) for v in (1, 2))
    assert first != second


def test_all_of_a_module_counts_if_its_names_are_read_as_text(hash_of):
    kernel = "def Plan(name): return getattr(piece, name)"
    assert hash_of(kernel, HEAD, piece="A = 1") != hash_of(kernel, HEAD, piece="A = 2")


def test_a_top_level_call_counts_unless_it_is_into_an_exempt_module(hash_of):
    plain, calling = "def Plan(): pass", "def Plan(): pass\nf(globals())"
    assert hash_of(calling) != hash_of(plain)
    assert hash_of(calling, piece="AFFECTS_KERNEL_HASH = False\ndef f(x): pass") == hash_of(plain)


def test_the_release_counts_only_where_source_is_missing(hash_of):
    assert hash_of(release="1.0") == hash_of(release="1.1")
    by_name = {"kernel": "def Plan(): importlib.import_module('pkg.piece')", "head": "import importlib"}
    for hidden in ({"compiled": ["piece"]}, {"compiled": ["kernel"]}, by_name):
        assert hash_of(release="1.0", **hidden) == hash_of(release="1.0", **hidden)
        assert hash_of(release="1.0", **hidden) != hash_of(release="1.1", **hidden)


def test_every_version_of_python_gives_the_same_hash(hash_of):
    """It holds the syntax whose tree differs among versions. A new value here makes every winner stale."""
    kernel = """
        class Plan(dict):
            def __call__(self, x, /, *rest, y=1.5, z, **more):
                match x:
                    case {"a": a, **others} if (n := len(others)):
                        return f"{a!r:>{n}}{y=}" "\U0001fae8" f"{z:{n}d}", u"", b"", {**more}
                try:
                    x = {k: (lambda: v) for k, v in rest[1:, ...]}
                except* ValueError as error:
                    raise TypeError from error
    """
    assert hash_of(kernel) == "bed52c3695340b88"


class Copy:
    """The kernels and the example, copied so that they can be edited."""

    def __init__(self, folder):
        self.folder = folder
        for package in (Path(autotune_kernels.__file__).parent, EXAMPLE):
            shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__"))

    def edit(self, pattern, replacement, files="*.py"):
        count = 0
        for path in self.folder.rglob(files):
            text, found = re.subn(pattern, replacement, path.read_text(), flags=re.MULTILINE)
            path.write_text(text)
            count += found
        assert count, f"nothing matches {pattern}"

    def file_with(self, text):
        (path,) = (path for path in self.folder.rglob("*.py") if text in path.read_text())
        return path

    def rename_module(self, path):
        self.edit(rf"(autotune_kernels[.\w]*\.){path.stem}\b", r"\1renamed")
        for other in self.folder.rglob("*.py"):
            pattern = rf"^(from autotune_kernels[.\w]* import (?:\w+, )*){path.stem}\b"
            other.write_text(re.sub(pattern, rf"\1renamed as {path.stem}", other.read_text(), flags=re.M))
        path.rename(path.with_stem("renamed"))

    def hashes(self):
        code = """if True:
            import json, sys
            from autotune_kernels.registry import BUILT_IN, EXPERT_FAMILIES, GATED
            from own_kernel import Example
            families = BUILT_IN | EXPERT_FAMILIES | GATED | {"example": Example()}
            print(json.dumps({name: family.source_hash() for name, family in families.items()}))
            assert not {"torch", "triton"} & sys.modules.keys()
        """
        env = os.environ | {"PYTHONPATH": os.pathsep.join([str(self.folder), *sys.path])}
        return json.loads(subprocess.check_output([sys.executable, "-P", "-c", code], env=env))


@pytest.fixture(scope="module")
def unedited(tmp_path_factory):
    hashes = Copy(tmp_path_factory.mktemp("unedited")).hashes()
    assert {name: hashes[name] for name in BUILT_IN} == {n: f.source_hash() for n, f in BUILT_IN.items()}
    return hashes


ALL = {*BUILT_IN, "example"}
HOPPERS = {"hopper", "hopper_precise"}
NO_QUANTIZER = {"gemv", "sliced"}


@pytest.mark.parametrize(
    ("pattern", "replacement", "files", "changed"),
    [
        (r"^FP8_MAX = 448", "FP8_MAX = 240", "reference.py", ALL),
        (r"^GROUP = 128", "GROUP = 64", "problem.py", ALL),
        (r"^MIN_AMAX = 1e", "MIN_AMAX = 2e", "reference.py", ALL - NO_QUANTIZER),
        (r"^(def sums_per_thread.*\n)", r"\1    return 64\n", "families/hopper.py", {"hopper"}),
        (r"^(def _slabs.*\n)", r"\1    return 1\n", "families/hopper_precise.py", {"hopper_precise"}),
        (r"^(def _registers.*\n)", r"\1    return 96\n", "gpu/hopper.py", {"hopper"}),
        (r"^(def main_columns.*\n)", r"\1    return 64\n", "*.py", HOPPERS),
        (r"^(def prefetch_to_l2.*\n)", r"\1    return\n", "*.py", ALL - NO_QUANTIZER),
        (r'(enable_fp_fusion"\] =) True', r"\1 False", "*.py", ALL),
        (r"return pad_k\(self.k\)", "return 2 * pad_k(self.k)", "problem.py", ALL - {"tiled", "scaled_mm"}),
        (r'else "token"', 'else "tensor"', "problem.py", ALL - NO_QUANTIZER),
        (r"BLOCK_K = tl.constexpr\(128", "BLOCK_K = tl.constexpr(64", "own_kernel/kernel.py", {"example"}),
        (r'stages=p\["stages"\]', "stages=2", "own_kernel/kernel.py", {"example"}),
    ],
)
def test_a_real_edit_changes_the_families_that_use_it(
    unedited, tmp_path, pattern, replacement, files, changed
):
    copy = Copy(tmp_path)
    copy.edit(pattern, replacement, files)
    assert {name for name, found in copy.hashes().items() if found != unedited[name]} & ALL == changed


def test_an_edit_to_the_sort_changes_only_the_grouped_families(unedited, tmp_path):
    copy = Copy(tmp_path)
    copy.edit(r"^TALL_TILE = 64", "TALL_TILE = 32")
    changed = {name for name, found in copy.hashes().items() if found != unedited[name]}
    assert changed == {"experts_tiled", "experts_hopper"}


def edit_the_search(copy):
    copy.edit(r"^( +)(def (suits|seeds|guess|why_illegal|smem_bytes)\(.*:\n)", r"\1\2\1    print()\n")
    copy.edit(r'"stages": \(3, ', '"stages": (2, 3, ')


def edit_unrelated_code(copy):
    copy.edit(r"^(def quantize_weight.*\n)", r"\1    print()\n")
    copy.edit(r"^( +)(def (fp8_bytes|has_tensor_memory)\(.*\n)", r"\1\2\1    print()\n")
    copy.edit(r"^class Plan\b", "UNUSED = 1\n\n\nclass Plan")


def edit_comments_and_annotations(copy):
    copy.edit(r'^( +)"""(?=\w)', r'\1"""Reworded. ', "gpu/*.py")
    copy.edit(r"  # .*", "", "gpu/*.py")
    copy.edit(r": tl\.tensor\b", "")
    copy.edit(r"\) -> None:", "):")


def rename_modules(copy):
    copy.rename_module(copy.file_with("def await_previous_kernel("))
    copy.rename_module(copy.file_with("def quantize_weight("))
    copy.edit(r"own_kernel\.kernel", "own_kernel.device_code")
    (copy.folder / "own_kernel/kernel.py").rename(copy.folder / "own_kernel/device_code.py")


def rename_definitions(copy):
    copy.edit(r"\b(sums_per_thread|locate_tile|MIN_AMAX|matmul|amax(?!\())\b", r"new_\1", "*.py")


def move_and_reorder_definitions(copy):
    path = copy.file_with("def cdiv(")
    cdiv, pad_k = (re.search(rf"def {name}\(.*\n.*\n", path.read_text())[0] for name in ("cdiv", "pad_k"))
    path.with_stem("arithmetic").write_text(cdiv)
    path.write_text(
        path.read_text().replace(cdiv, "from .arithmetic import cdiv\n").replace(pad_k, "") + pad_k
    )


def edit_and_rename_the_host_code(copy):
    for path in (copy.file_with("def scratch("), copy.file_with("def raw_stream(")):
        copy.edit(r"^(def .*:\n)", r"\1    print()\n", path.name)
    copy.rename_module(copy.file_with("def scratch("))


@pytest.mark.parametrize(
    "edit",
    [
        edit_the_search,
        edit_unrelated_code,
        edit_comments_and_annotations,
        rename_modules,
        rename_definitions,
        move_and_reorder_definitions,
        edit_and_rename_the_host_code,
    ],
)
def test_a_real_edit_that_leaves_the_binaries_alone_changes_nothing(unedited, tmp_path, edit):
    copy = Copy(tmp_path)
    edit(copy)
    assert copy.hashes() == unedited
