"""Has Triton's own launchers hand kernels for an H100 to `stand_in_libcuda.c`, on tensors of the CPU."""

import ctypes
import json
import os
import subprocess
from pathlib import Path

import triton
from triton.backends.nvidia.driver import CudaDriver, include_dirs

from autotune.runtime import launch_cache, producers
from autotune_kernels.device import SHORT_NAMES

H100 = SHORT_NAMES["h100"]


class StandInDriver:
    """It cannot be undone, so it is for a process of its own."""

    def __init__(self, folder):
        path, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("stand_in_libcuda.c")
        build = [os.environ.get("CC", "gcc"), "-shared", "-fPIC", f"-Wl,-soname,{path.name}"]
        subprocess.run([*build, *(f"-I{folder}" for folder in include_dirs), source, "-o", path], check=True)
        # Whoever asks for a library of that name now gets this one, even on a machine with a real driver.
        self._library = ctypes.CDLL(path)
        self._library.take_launches.restype = ctypes.c_char_p
        assert hasattr(ctypes.CDLL(path.name), "take_launches"), "the real driver was loaded first"
        triton.knobs.nvidia.libcuda_path = os.fspath(folder)

        self.stream = 0x7F00_0000_1000
        driver = CudaDriver()
        driver.get_current_device = lambda: 0
        driver.get_device_capability = lambda device: divmod(H100.capability, 10)
        driver.get_current_stream = launch_cache.raw_stream = lambda device: self.stream
        triton.runtime.driver.set_active(driver)
        producers.gpu_of = lambda device: H100

    def take_launches(self):
        """What the driver has been asked to launch since the last call."""
        return [json.loads(line) for line in self._library.take_launches().splitlines()]

    def stop_recording(self):
        """For timing the host's share of a launch."""
        ctypes.c_int.in_dll(self._library, "recording").value = 0

    @property
    def tensor_maps_encoded(self):
        return ctypes.c_long.in_dll(self._library, "tensor_maps_encoded").value
