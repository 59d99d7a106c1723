"""The package's own tables, as a user with no GPU and no database meets them."""

import pytest
from click.testing import CliRunner

import autotune
from autotune._resolve.shipped import SWITCH
from autotune.cli.main import main
from autotune.doctor import kernels
from autotune.models.workload import workload

TABLES = [
    ("h100", "rowwise", "llama-8b", 1),
    ("h100", "tensorwise", "llama-8b", 1),
    ("h100", "blockwise", "llama-8b", 1),
    ("h100", "rowwise", "qwen2.5-7b", 1),
    ("h100", "rowwise", "qwen2.5-32b", 1),
    ("h100", "rowwise", "deepseek-v2-lite", 1),
    ("h100", "rowwise", "llama-70b", 4),
    ("h100", "rowwise", "llama-70b", 8),
    ("h100", "blockwise", "qwen3-32b", 1),
    ("h100", "blockwise", "qwen3-30b-a3b", 1),
    ("h100", "blockwise", "deepseek-v3", 8),
    ("h200", "rowwise", "llama-8b", 1),
]


@pytest.fixture(autouse=True)
def _real_tables(_own_data_folder, monkeypatch):
    monkeypatch.delenv(SWITCH)
    autotune.reload()


@pytest.mark.parametrize(("gpu", "recipe", "model", "tp"), TABLES)
def test_every_layer_of_a_listed_model_is_answered_at_any_m(gpu, recipe, model, tp):
    sources = {
        autotune.lookup(m, shape.n, shape.k, gpu=gpu, recipe=recipe, mode=mode).source
        for shape in workload(model, None, tp, "fused").shapes
        for m in (1, 100, 700, 100_000)
        for mode in ("graph", "eager")
    }
    assert sources == {"shipped"}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("show", "rowwise: shipped"),
        ("export --out t.json", "Wrote"),
        ("report --out r.html", "Yes. (shipped"),
    ],
)
def test_the_commands_need_only_the_gpu_s_name(line, said, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, [*line.split(), "--gpu", "h100", "--model", "llama-8b"])
    assert result.exit_code == 0
    assert said in result.stdout


def test_a_report_opens_with_the_recipe_that_has_an_answer():
    said = CliRunner().invoke(main, ["report", "--gpu", "h100", "--model", "qwen3-30b-a3b"]).stdout
    first, second = (line for line in said.splitlines() if line.startswith("NVIDIA"))
    assert "blockwise, precise, fused: Yes" in first
    assert "rowwise, fused: Not known yet" in second


@pytest.mark.parametrize(("model", "is_said"), [("mixtral-8x7b", True), ("qwen3-30b-a3b", False)])
def test_an_export_says_if_it_lacks_the_models_experts(model, is_said, tmp_path):
    line = ["export", "--gpu", "h100", "--model", model, "--out", str(tmp_path / "t.json")]
    result = CliRunner().invoke(main, line)
    assert (result.exit_code, "No winner here is for the routed experts" in result.stderr) == (0, is_said)


def test_a_recipe_that_is_not_shipped_for_a_layer_points_to_the_one_that_is():
    line = ["show", "--gpu", "h100", "--experts", "128x8x2048x768", "--recipe", "rowwise"]
    assert "with --recipe blockwise, some do" in " ".join(CliRunner().invoke(main, line).stderr.split())


def test_doctor_says_where_to_tune_and_that_a_fused_table_is_whole(monkeypatch):
    monkeypatch.setattr(kernels, "check_gpu_and_kernels", lambda: (None, []))
    line = ["doctor", "--gpu", "h100", "--model", "qwen2.5-32b"]
    said = CliRunner().invoke(main, line).stdout
    assert "check with --layout fused" in said
    assert "Next: on that GPU: autotune run --model qwen2.5-32b" in said
    assert CliRunner().invoke(main, [*line, "--layout", "fused"]).exit_code == 0
    assert "--layout" not in CliRunner().invoke(main, [*line[:-1], "llama-70b"]).stdout
