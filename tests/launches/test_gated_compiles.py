"""While the GPU's worker compiles, nothing is timed. So the compile pool does all that it can."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("m", [1, 64])
def test_a_gated_harness_compiles_only_the_quantizer_of_its_input(m, tmp_path):
    own = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    environment = os.environ | own | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "launches.gated_compiles", str(m)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()) == (0, ["quantize_rows"]), result.stderr
