"""Whole jobs, typed as a user would, at a real model's shape with random weights."""

import json
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any

import torch

from nibble.bench.jobs import host
from nibble.bench.jobs.catalog import BEYOND_THE_GPU, CASES, JOBS, SHAPES, USUAL_SHAPE, Case, Files
from nibble.bench.jobs.process import Process, seconds_to_first_step, start_seconds, started, watch
from nibble.bench.steps.random_model import write_config, write_model
from nibble.bench.steps.rl import write_words
from nibble.bench.steps.workload import ONE_GPU, Shape, open_shape
from nibble.checkpoint import locate
from nibble.checkpoint.folder import CONFIG, read_json
from nibble.errors import Refusal
from nibble.memory.planner import GB
from nibble.memory.setup import SHAPES as KNOWN_SHAPES
from nibble.memory.setup import read_setup
from nibble.model.families import cut
from nibble.system.progress import activity, notice
from nibble.system.provenance import provenance
from nibble.system.terminal import aligned
from nibble.train.settings import SftSettings

MADE_UP = "nibble.bench.jobs.made_up"
COLUMNS = {
    **{"job": "job", "shape": "shape", "held_to_gb": "held to GB", "status": "status"},
    **{"start_seconds": "start s", "second_start_seconds": "again s"},
    **{"seconds_to_first_step": "first step s", "step_seconds": "step s", "tokens_per_second": "tokens/s"},
    **{"peak_gb": "peak GB", "folder_gb": "folder GB", "save_wait_seconds": "save waits s"},
    **{"seconds_after_last_step": "ends in s"},
}


def choose(jobs: Sequence[str], shapes: Sequence[str], held_to: Sequence[float]) -> list[Case]:
    """A size of 0 is the whole GPU. With none given, each job is held to the sizes that it usually is.

    Once anything is chosen, a job with a shape of its own runs only if it is named.
    """
    if unknown := set(jobs) - JOBS.keys():
        raise Refusal(f"--job takes {', '.join(JOBS)}, not {min(unknown)!r}")
    if not (jobs or shapes or held_to):
        return CASES
    cases = []
    chosen = jobs or [job for job in JOBS if job not in SHAPES]
    pairs = product(shapes, chosen) if shapes else ((SHAPES.get(job, USUAL_SHAPE), job) for job in chosen)
    for shape, job in pairs:
        usual = [case for case in CASES if (case.job, case.shape) == (job, shape)]
        cases += [Case(job, shape, size or None) for size in held_to] or usual or [Case(job, shape)]
    return cases


def measure(
    cases: Sequence[Case], layers: int | None, shrink: int, cold: bool = False
) -> Iterator[dict[str, Any]]:
    """The record, each time that it has grown.

    If `cold`, each job begins with no kernel compiled, and is then started a second time. Not so those on
    made-up weights, whose start is not timed.
    """
    if any(case.held_to_gb for case in cases) and not torch.cuda.is_available():
        raise Refusal("holding a job to a size needs a GPU; without one, name --job and --shape")
    kinds = {case: (case.shape, case.job in BEYOND_THE_GPU) for case in cases}
    shapes = {
        (name, is_made_up): _on_one_gpu(name, layers) if is_made_up else open_shape(name, layers, ())
        for name, is_made_up in dict.fromkeys(kinds.values())
    }
    rows: list[dict[str, Any]] = []
    with ExitStack() as exits:
        # As Ctrl-C, so that no job runs on and no model is left on the disk.
        exits.callback(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
        )
        # These start now, so that their imports are done by their turn.
        waiting = {
            case: exits.enter_context(started(MADE_UP)) for case in kinds if case.job in BEYOND_THE_GPU
        }
        for (name, is_made_up), shape in shapes.items():
            with _written(shape, is_made_up, shrink) as files:
                for case in (case for case in kinds if kinds[case] == (name, is_made_up)):
                    figures, origin = _figures(case, files, layers, waiting.get(case), cold), provenance()
                    sizes = {"shape": shape.name, "layers": shape.setup.architecture.layers, "shrink": shrink}
                    made_by = {"commit": origin["commit"], "measured_by": origin["command"]}
                    rows.append(case._asdict() | sizes | figures | made_by)
                    yield {"format_version": 1, "card": origin["hardware"].get("gpu"), **origin, "jobs": rows}


@contextmanager
def _written(shape: Shape, is_made_up: bool, shrink: int) -> Iterator[Files]:
    with tempfile.TemporaryDirectory(prefix="nibble-bench-") as place:
        with activity(f"writing random weights of {shape.name}"):
            (write_config if is_made_up else write_model)(model := Path(place, "model"), shape)
            files = Files(Path(place), len(write_words(model, shape)), shrink)
            keep_tokenizer(model)
        yield files


def _figures(
    case: Case, files: Files, layers: int | None, made_up: Process | None, cold: bool
) -> dict[str, Any]:
    rate = round(host.rate_to_gpu() / GB, 1) if torch.cuda.is_available() else None
    arguments, folder = [*JOBS[case.job](files), "--model=model", "--out=out"], files.folder
    if layers and made_up:  # A few layers would fit.
        arguments.append(f"--set=model.offloaded_layers={layers}")
    if case.job.endswith("-12gb") and not case.held_to_gb:
        notice(f"Warning: {case.job} is held to no size here. On a GPU, --held-to 12 holds it.")
    with _held_to(case.held_to_gb), activity(case.job):
        figures = _run_made_up(made_up, case, arguments, folder) if made_up else _run(arguments, folder, cold)
    notice(f"{case.job} ended with status {figures['status']} after {figures['seconds']} s.")
    figures.setdefault("kernel_cache", "as found")
    figures.setdefault("second_start_seconds", None)
    return figures | {"host_to_gpu_gb_per_second": rate}


def _on_one_gpu(name: str, layers: int | None) -> Shape:
    """With its experts packed, as NVIDIA's copies are, whether or not it fits."""
    setup = read_setup(name, settings := SftSettings(), settings.micro_batch_tokens, layers)
    folder = KNOWN_SHAPES / name if (KNOWN_SHAPES / name).is_dir() else locate(name, weights=False)
    config = cut(read_json(folder / CONFIG), setup.architecture.layers)
    return Shape(Path(name).name, config, ONE_GPU, setup.repacked("experts"))


def keep_tokenizer(model: Path) -> None:
    """For some families, transformers puts their own tokenizer in place of the stored one, and a word would
    be five tokens. It does not where there is an `auto_map`, which nibble never follows."""
    config = json.loads((file := model / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(config | {"auto_map": {"AutoTokenizer": [None, "unused.Tokenizer"]}}))


def added_to(earlier: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """Keeps the other cases of an earlier record from the same kind of GPU."""

    def case(row: dict[str, Any]) -> list[Any]:
        return [row[key] for key in (*Case._fields, "layers", "shrink")]

    rows = earlier["jobs"] if earlier and earlier["card"] == record["card"] else []
    return record | {
        "jobs": [row for row in rows if case(row) not in map(case, record["jobs"])] + record["jobs"]
    }


def table(record: dict[str, Any]) -> str:
    rows = [["-" if row[key] is None else str(row[key]) for key in COLUMNS] for row in record["jobs"]]
    return aligned([list(COLUMNS.values()), *rows])


@contextmanager
def _held_to(size_gb: float | None) -> Iterator[None]:
    """This process takes the rest of the GPU, so the job needs no setting, and its CUDA context counts."""
    torch.cuda.empty_cache()
    spare = torch.cuda.mem_get_info()[0] - int(size_gb * GB) if size_gb else 0
    ballast = torch.empty(spare, dtype=torch.uint8, device="cuda") if spare > 0 else None
    yield
    del ballast


def _run(arguments: list[str], folder: Path, cold: bool) -> dict[str, Any]:
    kernels = Path(tempfile.mkdtemp(prefix="kernels-", dir=folder)) if cold else None
    with started("nibble", arguments, folder, kernels) as process:
        figures = watch(process, arguments, folder / "out")
    if not cold:
        return figures
    with started("nibble", arguments, folder, kernels) as process:
        again = start_seconds(seconds_to_first_step(process, folder / "out"), figures["step_seconds"])
    return figures | {"kernel_cache": "empty", "second_start_seconds": again}


def _run_made_up(process: Process, case: Case, arguments: list[str], folder: Path) -> dict[str, Any]:
    """A trial of a few layers shares the host's memory if the whole model would have to."""
    shares = host.must_share(planned := host.planned_host_bytes(case.shape, case.held_to_gb))
    assert process.job.stdin
    with suppress(BrokenPipeError):  # Then it has failed already, and `watch` says how.
        process.job.stdin.write(json.dumps([str(folder), shares, arguments]).encode() + b"\n")
    return watch(process, arguments, folder / "out") | {
        **dict.fromkeys(("seconds_to_first_step", "start_seconds", "folder_gb", "seconds_after_last_step")),
        "weights": "made up in memory, and the run saves nothing",
        "layers_share_host_memory": shares,
        "planned_host_gb": round(planned / GB, 1),
    }
