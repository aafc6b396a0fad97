"""What a cluster's own software and settings can break. All of it shows on a login node, with no GPU."""

import os
import platform
import shutil
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from nibble.doctor import Finding
from nibble.experiment.cluster import profile
from nibble.nvfp4 import blackwell
from nibble.sampling.sglang.server import CUBIN_VARIABLE, cubin_folder, find_python
from nibble.sampling.sglang.settings import SglangSettings
from nibble.system import checkout, extras

LEAST_GLIBC = (2, 34)
"""The tag of SGLang's wheel."""
WITHOUT_SGLANG = "the rig glm52-one-node needs no SGLang"


def slurm_profile() -> Iterator[Finding]:
    if not Path("workflow/profiles", profile.NAME).is_dir() or not find_spec("snakemake"):
        yield Finding("profile", "skipped", "this needs Snakemake, and the checkout as the working folder")
    elif not (found := profile.found_profile()) or not profile.is_ours(found):
        cure = "restore the link with `ln -s workflow/profiles/slurm slurm`"
        yield Finding(
            "profile", "failed", f"--profile slurm finds {found or 'nothing'}, not nibble's; {cure}"
        )
    else:
        theirs = profile.users_profile()
        taken = f", with {profile.describe(profile.placement(theirs))} from {theirs}" if theirs else ""
        yield Finding("profile", "ok", f"--profile slurm is nibble's{taken}")


def transformer_engine(needed: bool) -> Iterator[Finding]:
    if find_spec("transformer_engine"):
        version = blackwell.load().__version__
        yield Finding("te", "ok", f"Transformer Engine {version} loads beside cuBLAS {blackwell.cublas()}")
    elif not needed:
        yield Finding("te", "skipped", "Transformer Engine is not installed")
    else:
        compiler = "" if shutil.which(os.environ.get("CXX", "c++")) else "put a C++ compiler on PATH and "
        cure = f"{compiler}{extras.install_te()}, or set model.backend=triton"
        yield Finding("te", "failed", f"Transformer Engine is not installed; {cure}")


def glibc() -> Iterator[Finding]:
    name, version = platform.libc_ver()
    recent = name == "glibc" and tuple(map(int, version.split(".")[:2])) >= LEAST_GLIBC
    detail = f"{version or 'none'}; SGLang needs {'.'.join(map(str, LEAST_GLIBC))} or later"
    yield Finding.judge("glibc", recent, detail + ("" if recent else f", and {WITHOUT_SGLANG}"))


def flashinfer(settings: SglangSettings) -> Iterator[Finding]:
    """It compiles some kernels at first use, and would download others."""
    python = find_python(settings)
    folders = [str(folder) for folder in Path(python).parents[1].glob("lib/python*/site-packages")]
    versions = {
        package.name.replace("_", "-"): package.version for package in metadata.distributions(path=folders)
    }
    if not (version := versions.get("flashinfer-python")):
        yield Finding("cubins", "skipped", f"there is no FlashInfer beside {python}")
        return
    nvcc = shutil.which("nvcc") or shutil.which(
        Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc")
    )
    yield Finding.judge(
        "nvcc", bool(nvcc), str(nvcc or "SGLang compiles kernels with it; load CUDA 13 first")
    )

    cure = checkout.hint(
        "run environments/sglang/gpu/install on a node that has the internet",
        "install flashinfer-cubin, at FlashInfer's version, in SGLang's environment",
    )
    stamp = (folder := cubin_folder(python)).with_suffix(".version")
    if named := os.environ.get(CUBIN_VARIABLE):
        there, where, cure = any(Path(named).rglob("*.cubin")), named, f"unset {CUBIN_VARIABLE}, and {cure}"
    elif not folder.is_dir() and versions.get("flashinfer-cubin") == version:
        there, where = True, "the package flashinfer-cubin"
    else:
        there, where = folder.is_dir() and stamp.is_file() and stamp.read_text() == version, str(folder)
    lack = f"{where} lacks the kernels of FlashInfer {version}, so a compute node would download them; {cure}"
    yield Finding.judge("cubins", there, f"FlashInfer {version} reads them from {where}" if there else lack)
