"""A replay asks of the driver what the ordinary launch does. `scripts/test` runs this on two Tritons."""

import os
import subprocess
import sys
from pathlib import Path


def test_replays_against_a_stand_in_driver():
    checks = Path(__file__).with_name("replay_checks.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks, "-k", "not every_path"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "PYTEST_ADDOPTS": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
