"""Compiles and launches CUDA C++ with the compiler and the bindings that torch installs."""

import ctypes
import hashlib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from triton.runtime.cache import get_cache_manager

OWN_INSTRUCTIONS = {(9, 0): "90a"}  # The target that allows those of Hopper, which later GPUs lack.


def compile_source(file: str, macros: Mapping[str, object], capability: tuple[int, int]) -> bytes:
    """Machine code, from a file of this package. It is kept in Triton's cache."""
    source = resources.files(__package__).joinpath(file).read_bytes()
    inputs = source, macros, capability, OWN_INSTRUCTIONS, _checked(nvrtc.nvrtcVersion())
    cache = get_cache_manager(hashlib.sha256(repr(inputs).encode()).hexdigest())
    if kept := cache.get_file(name := f"{file}bin"):
        return Path(kept).read_bytes()
    cache.put(code := _compile(source, file, macros, capability), name)
    return code


def _compile(source: bytes, file: str, macros: Mapping[str, object], capability: tuple[int, int]) -> bytes:
    [program] = _checked(nvrtc.nvrtcCreateProgram(source, file.encode(), 0, [], []))
    try:
        target = OWN_INSTRUCTIONS.get(capability, "{}{}".format(*capability))
        options = ["--std=c++17", f"--gpu-architecture=sm_{target}"]
        options += [f"-D{name}={value}" for name, value in macros.items()]
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = bytes(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"{file} does not compile with {' '.join(options)}:\n{log.decode()}")
        code = bytes(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """A function of one structure, on one GPU."""

    def __init__(self, code: bytes, name: str, threads: int, shared_bytes: int, device: torch.device) -> None:
        self.threads, self.shared_bytes, self.device = threads, shared_bytes, device
        with torch.cuda.device(device):
            torch.cuda.set_device(device)  # This gives a new thread its CUDA context.
            [self._module] = _checked(driver.cuModuleLoadData(code))
            [self._function] = _checked(driver.cuModuleGetFunction(self._module, name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))

    def launch(self, grid: tuple[int, int, int], argument: ctypes.Structure, early: bool = False) -> None:
        """On torch's stream. If `early`, it starts once the kernel before it allows, which needs Hopper."""
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = self.threads, 1, 1
        config.sharedMemBytes = self.shared_bytes
        config.hStream = driver.CUstream(torch.cuda.current_stream(self.device).cuda_stream)
        if early:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        arguments = ctypes.c_void_p(ctypes.addressof(argument))
        with torch.cuda.device(self.device):
            torch.cuda.set_device(self.device)
            _checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(arguments), 0))


def _checked(returned: tuple[Any, ...]) -> list[Any]:
    status, *values = returned
    if status:
        raise RuntimeError(f"CUDA reports {status.name}")
    return values
