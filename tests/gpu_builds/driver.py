"""A pytest plugin that lets autograd run on fake CUDA tensors. It must load before torch does.

Autograd asks from C++ how many GPUs there are and whether each has a context, so no mock can answer.
"""

import ctypes
import subprocess
import tempfile

SOURCE = """
signed char gpus;
signed char device_count(void) __asm__("_ZN3c104cuda12device_countEv");
signed char device_count(void) { return gpus; }
int cuDevicePrimaryCtxGetState(int gpu, unsigned *flags, int *is_active) { return *is_active = 0; }
"""
FAKE_GUARD_GPUS = 8  # how many torch's guard for fake devices claims


def pretend_to_be_the_driver():
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/driver.so"
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, "-x", "c", "-"]
        subprocess.run(command, input=SOURCE, text=True, check=True)
        library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)

    import torch

    torch._C._ensureCUDADeviceGuardSet()  # it does so only while there is no GPU
    ctypes.c_byte.in_dll(library, "gpus").value = FAKE_GUARD_GPUS


pretend_to_be_the_driver()
