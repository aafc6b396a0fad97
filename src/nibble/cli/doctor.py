"""`nibble doctor`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from nibble.errors import Refusal

commands = typer.Typer()

SECONDS_FOR_A_RUNNING_SERVER = 30


@commands.command()
def doctor(
    model: Annotated[str | None, typer.Option(help="Plan RL on this folder, Hub name or glm52.")] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, help="The run will have this many process ranks.")
    ] = None,
    sampler: Annotated[
        str | None,
        typer.Option(
            metavar="URL|sglang",
            help="A running SGLang that serves --model, or start one.  [default: start one if installed]",
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="Where the run will write.")] = Path(),
    config: Annotated[Path | None, typer.Option(help="A YAML file of settings for `nibble rl`.")] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    login_node: Annotated[
        bool, typer.Option("--login-node", help="Make only the checks that need no GPU.")
    ] = False,
    save_minutes: Annotated[int | None, typer.Option(min=1, help="A save must take less than this.")] = None,
) -> None:
    """Check GPUs, driver, versions, disk, memory, kernels and SGLang before a long run."""
    from nibble.sampling.sglang.settings import OWN_SERVER
    from nibble.train.rl.command_settings import RlCommandSettings

    settings = RlCommandSettings.load(config, overrides or ())
    if sampler and sampler != OWN_SERVER:
        from nibble.sampling.sglang.client import check_url

        check_url(sampler)
        if not model:
            raise Refusal("--sampler URL needs --model, the one that it serves")
        if "start_seconds" not in settings.sglang.model_fields_set:
            brief = settings.sglang.model_copy(update={"start_seconds": SECONDS_FOR_A_RUNNING_SERVER})
            settings = settings.model_copy(update={"sglang": brief})
    from nibble.doctor.checks import examine, examine_site

    if login_node:
        checks = examine_site(model, settings, sampler, out, save_minutes)
    else:
        checks = examine(model, settings, gpus, sampler, out, save_minutes)
    findings = []
    for finding in checks:
        findings.append(finding)
        if not as_json:
            print(f"{finding.verdict:<9}{finding.check:<17}{finding.detail}", flush=True)
    if as_json:
        print(json.dumps([asdict(finding) for finding in findings], indent=2))
    if failed := [finding.check for finding in findings if finding.verdict == "failed"]:
        raise Refusal(f"failed: {'; '.join(failed)}")
