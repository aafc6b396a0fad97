"""nibble runs from its checkout or from a wheel, and only the checkout has the scripts and the manual."""

from pathlib import Path

ROOT = Path(__file__).parents[3]


def hint(in_checkout: str, installed: str) -> str:
    """Every message that names a path in the checkout goes through this."""
    return in_checkout if (ROOT / "environments").is_dir() and (ROOT / "src/nibble").is_dir() else installed


def install_sglang() -> str:
    return hint("run environments/sglang/gpu/install", "install SGLang in an environment of its own")
