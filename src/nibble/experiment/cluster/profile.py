"""Snakemake's profile `slurm`. A user or a site may have one of that name, and Snakemake reads only one.

It looks in the working folder first, so the checkout has a link there to nibble's, which takes from theirs.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nibble.system.progress import notice

NAME = "slurm"
OPTIONS = ("slurm-qos", "slurm-reservation")
RESOURCES = ("slurm_account", "slurm_partition", "qos", "constraint", "clusters")
"""These say where a job may go. What it takes there is the rig's to say."""


def found_profile(name: str = NAME) -> Path | None:
    """The file that Snakemake reads for `--profile name`."""
    from snakemake.cli import get_profile_dir

    found = get_profile_dir(name)
    return found[1] if found else None


def is_ours(profile: Path) -> bool:
    return profile.with_name("rig.yaml").is_file() and __name__ in profile.read_text(encoding="utf-8")


def users_profile() -> Path | None:
    """The one that Snakemake would read if nibble had none."""
    user = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    for folder in (user, *(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)):
        if (profile := found_profile(str(Path(folder, "snakemake", NAME).absolute()))) and not is_ours(
            profile
        ):
            return profile
    return None


def placement(profile: Path) -> dict[str, Any]:
    """Its options that say where a job may go."""
    from snakemake.profiles import ProfileConfigFileParser

    with profile.open(encoding="utf-8") as stream:
        options = ProfileConfigFileParser().parse(stream)
    taken = {name: options[name] for name in OPTIONS if name in options}
    given = options.get("default-resources", [])
    resources = [given] if isinstance(given, str) else map(str, given)
    if kept := [resource for resource in resources if resource.partition("=")[0].strip() in RESOURCES]:
        taken["default-resources"] = kept
    return taken


def describe(taken: Mapping[str, Any]) -> str:
    words = [
        *taken.get("default-resources", ()),
        *(f"{name}={taken[name]}" for name in OPTIONS if name in taken),
    ]
    return " ".join(words) or "nothing"


def users_placement() -> dict[str, Any]:
    """Called by workflow/profiles/slurm/config.yaml."""
    if not (profile := users_profile()):
        return {}
    taken = placement(profile)
    notice(f"From {profile}, nibble's profile takes only: {describe(taken)}")
    if "default-resources" in taken:
        notice("--default-resources on the command line replaces those resources, so it must repeat them.")
    return taken
