import json
import subprocess
import sys
from pathlib import Path

import pytest

from cli.screen import lines
from engines.samples import GRID, file_name, row, table, write

LLAMA = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
MOE = "E=256,N=128,device_name=NVIDIA_H200,dtype=int8_w8a16.json"


def missing(cli, flags, exit_code):
    findings = json.loads(cli(f"audit t --json {flags}", exit_code).stdout)["findings"]
    return {each["path"]: each["level"] for each in findings if each["check"] == "missing"}


def test_good_tables_pass_and_other_files_are_not_covered(cli):
    good = write(Path("t/dense", file_name()))
    write(Path("t/moe", MOE))
    write(Path("t", file_name().replace("fp8", "int8")))
    write(Path("t/config.json"), {"hidden_size": 4096})
    write(Path("t/LICENSE"), b"text")
    write(Path("t", f"._{file_name()}"), b"\0\5")
    screen = lines(cli(f"audit t '{good}' t/dense --engine vllm").stdout)
    assert f"t/moe/{MOE}: a MoE table for int8_w8a16" in screen
    assert screen[-1] == "Checked 1 table for vLLM: 0 faults, 0 warnings, 3 files not covered"


def test_many_files_that_are_not_covered_are_counted_by_kind(cli):
    for experts in range(1, 12):
        write(Path("t", f"E={experts},N=512,device_name=NVIDIA_H200.json"))
    write(Path("t", MOE))
    assert lines(cli("audit t --engine vllm").stdout)[1:3] == [
        "11 files: a MoE table for unquantized weights",
        "1 file: a MoE table for int8_w8a16",
    ]
    assert len(json.loads(cli("audit t --engine vllm --json").stdout)["not_covered"]) == 12


def test_a_fault_exits_with_1_and_is_said_once_for_all_its_rows(cli):
    path = write(Path("t", file_name()), {m: row(BLOCK_SIZE_K=256) for m in GRID})
    message = "BLOCK_SIZE_K 256 silently gives wrong output: it must divide 128"
    screen = lines(cli("audit t --engine vllm", exit_code=1).stdout)
    assert screen[:2] == [str(path), f"fault at M=1, 2, 4, 8, 16, 24 and 12 more: {message}"]
    finding = {"path": str(path), "level": "fault", "check": "block_k", "message": message, "rows": [*GRID]}
    printed = json.loads(cli("audit t --engine vllm --json", exit_code=1).stdout)
    assert printed == {"checked": [str(path)], "not_covered": [], "findings": [finding]}


def test_a_warning_alone_exits_with_0(cli):
    write(Path("t", file_name("sglang")), table() | {"1": row(BLOCK_SIZE_K=64)})
    assert "0 faults, 1 warning" in cli("audit t --engine SGLang").stdout


def test_a_folders_misnamed_and_unreadable_tables_are_faults(cli):
    write(Path("t/best.json"))
    write(Path("t", file_name() + ".txt"))
    Path("t", file_name()).symlink_to("gone")
    assert "Checked 3 tables for vLLM: 3 faults" in cli("audit t --engine vllm", exit_code=1).stdout


def test_a_named_file_that_is_no_table_is_a_fault(cli):
    write(Path("config.json"), {"hidden_size": 4096})
    assert "never looks for this name" in cli("audit config.json --engine vllm", exit_code=1).stdout


def test_a_model_needs_each_fused_layer_on_each_gpu(cli):
    for n, k in LLAMA:
        write(Path("t", file_name(n=n, k=k)))
    assert missing(cli, "--engine vllm --model llama-8b", 0) == {}
    sharded = missing(cli, "--engine vllm --model llama-8b --tp 1,2", 1)
    assert set(sharded) == {
        file_name(n=n, k=k) for n, k in [(3072, 4096), (4096, 2048), (14336, 4096), (4096, 7168)]
    }
    write(Path("t", file_name(gpu="NVIDIA_L40S", n=6144, k=4096)))
    expected = {file_name(gpu="NVIDIA_L40S", n=n, k=k): "fault" for n, k in LLAMA[1:]}
    assert missing(cli, "--engine vllm --model llama-8b", 1) == expected


def test_channelwise_tables_may_be_missing_and_do_not_serve_a_blockwise_checkpoint(cli):
    write(Path("t", file_name("channelwise", n=6144, k=4096)), table("channelwise"))
    expected = {file_name("channelwise", n=n, k=k): "warning" for n, k in LLAMA[1:]}
    assert missing(cli, "--engine sglang --model llama-8b", 0) == expected
    assert file_name("sglang", n=7168, k=2048) in missing(
        cli, "--engine sglang --model deepseek-v3 --tp 8", 1
    )


def test_with_no_dense_table_every_layer_is_missing(cli):
    write(Path("t", MOE))
    expected = {file_name(gpu="<GPU>", n=n, k=k): "fault" for n, k in LLAMA}
    assert missing(cli, "--engine vllm --model llama-8b", 1) == expected


def test_a_layer_that_the_checkpoint_leaves_in_16_bits_needs_no_table(cli):
    write(Path("t", MOE))
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128], "ignored_layers": ["down_proj"]}
    write(Path("config.json"), {"model_type": "llama", "num_hidden_layers": 1, "quantization_config": scheme})
    needed = {file_name(gpu="<GPU>", n=n, k=4096) for n in (12288, 4096, 22016)}
    assert set(missing(cli, "--engine vllm --model config.json", 1)) == needed


def test_a_checkpoint_that_the_engine_has_no_tables_for_is_refused(cli):
    write(Path("t", file_name()))
    config = {"model_type": "llama", "num_hidden_layers": 1, "quantization_config": {"quant_method": "fp8"}}
    write(Path("config.json"), config | {"architectures": ["LlamaForCausalLM"]})
    assert "is tensorwise" in cli("audit t --engine vllm --model config.json", exit_code=2).stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--engine vllm", "PATH"),
        (".", "--engine"),
        (". --engine trtllm", "sglang"),
        (". --engine vllm", "no JSON files"),
        ("typo --engine vllm", "cannot read typo"),
        (". --engine vllm --tp 2", "needs --model"),
        (". --engine vllm --model lama-8b", "did you mean llama-8b"),
    ],
)
def test_a_mistake_exits_with_2(cli, line, message):
    result = cli(f"audit {line}", exit_code=2)
    assert message in result.stderr
    assert not result.stdout


def test_text_from_a_file_stays_text(cli):
    write(Path("t", "[bold]\x1b[2J.json"), table() | {"[red]\x9b\ud800": 1})
    screen = cli("audit t --engine vllm", exit_code=1).stdout
    assert r"t/[bold]\x1b[2J.json" in screen
    assert r'"[red]\x9b\ud800"' in screen


def test_it_loads_nothing_heavy():
    write(Path("t", file_name()))
    script = """
import sys
from autotune.cli.main import main
assert main("audit t --engine vllm --model llama-8b".split(), standalone_mode=False) == 1
sys.exit(" ".join({"torch", "triton", "optuna", "sqlalchemy"} & set(sys.modules)) or 0)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("tp", "width", "side"), [(2, 384, 128), (4, 192, 64), (8, 96, 32)])
def test_experts_whose_blocks_are_cut_need_a_table_for_smaller_blocks(cli, tp, width, side):
    name = "E=128,N={},device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[{side},{side}].json"
    write(Path("t", name.format(7, side=128)))
    found = missing(cli, f"--engine vllm --model qwen3-30b-a3b --tp {tp}", 1)
    assert found == {name.format(width, side=side): "fault"}
