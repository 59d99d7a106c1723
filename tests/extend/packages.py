"""Installs packages that register kernel families, for one test."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import autotune
from autotune_kernels import fingerprint
from autotune_kernels.registry import FAMILIES

EXAMPLE = Path(__file__).parents[2] / "examples/own_kernel"

SPEC = """
from autotune.extend import DenseFamily, Params

class Base(DenseFamily):
    name = "{name}"
    plan = "{module}.kernel:Plan"
    parameters = {{"block_m": (16, 32, 64), "stages": (2, 3)}}

    def why_illegal(self, p, problem, device):
        return None

    def guess(self, problem, m, device):
        return Params(block_m=16, stages=2)

class Family(Base):
    {change}
"""


class Site:
    """A folder of installed packages, which worker processes see as well."""

    def __init__(self, folder):
        self.folder = folder

    def install(self, name="other", change="pass", *, distribution="their-kernels", **files):
        """A family that works until `change`, a line of its class, or one of `files` breaks it."""
        module = distribution.replace("-", "_")
        sources = {"spec": SPEC.format(name=name, module=module, change=change), "kernel": "class Plan: ..."}
        info = self.folder / f"{module}-1.2.dist-info"
        for folder in (self.folder / module, info):
            folder.mkdir()
        for stem, source in ({"__init__": ""} | sources | files).items():
            if source is not None:
                (self.folder / module / f"{stem}.py").write_text(source)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[autotune.families]\n{name} = {module}.spec:Family\n")
        self.restart()

    def uninstall_all(self):
        self.restart()
        for path in self.folder.iterdir():
            shutil.rmtree(path)

    def restart(self):
        """Forgets what a new process would not know."""
        packages = {path.name for path in self.folder.iterdir()}
        for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
            del sys.modules[name]
        importlib.invalidate_caches()
        FAMILIES.__init__()
        fingerprint._cached_hash.cache_clear()
        fingerprint._reader_of.cache_clear()
        autotune.reload()


@pytest.fixture
def site(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("site")
    monkeypatch.syspath_prepend(folder)
    yield Site(folder)
    Site(folder).restart()


@pytest.fixture(scope="session")
def built_example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    shutil.copytree(EXAMPLE, folder / "source")
    flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, folder / "source"], check=True)
    return folder / "site"


@pytest.fixture
def example(site, built_example):
    """The site, with `examples/own_kernel` in it as pip installed it."""
    shutil.copytree(built_example, site.folder, dirs_exist_ok=True)
    site.restart()
    return site
