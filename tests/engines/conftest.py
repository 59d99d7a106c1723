import pytest

from autotune.engines.audit.run import audit_tables
from engines.samples import file_name, write


@pytest.fixture
def audit(tmp_path):
    """The findings on one table, written under `name` or else under the right name for its kind."""

    def run(content=None, kind="vllm", name=None, **layer):
        path = write(tmp_path / (name or file_name(kind, **layer)), content)
        result = audit_tables([path], "vllm" if kind == "vllm" else "sglang")
        assert result.checked == [str(path)]
        return result.findings.get(str(path), [])

    return run
