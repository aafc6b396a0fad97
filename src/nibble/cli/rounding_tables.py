"""A report of quantizing or merging, as the commands print it."""

from pathlib import Path
from typing import Any


def print_layers(report: dict[str, Any], **columns: str) -> None:
    print("layer", *columns.values(), sep="  ")
    for layer, metrics in [*report["layers"].items(), ("all", report)]:
        if columns.keys() <= metrics.keys():
            print(
                f"{layer:>5}",
                *(f"{metrics[key]:{len(title)}.2%}" for key, title in columns.items()),
                sep="  ",
            )


def print_fidelity(report: dict[str, Any], wanted: str, beside: str) -> None:
    text = report["calibration"]
    print(f"\nCalibrated on {text['tokens']:,} tokens of {text['file'] or 'its own text'}.")
    if experts := report.get("experts"):
        print(
            f"Of {experts['count']:,} experts, {experts['with_few_tokens']:,} saw few tokens and "
            f"{experts['with_no_tokens']:,} none; those lean on their layer's statistics."
        )
    print(f"Against {wanted}, on {text['held_out_tokens']:,} other tokens:")
    print(f"{'':10}      KL  same top token{'  routing changed' if 'routing_changed' in report else ''}")
    for name, row in (("calibrated", report), (beside, report[beside])):
        routing = f"{row['routing_changed']:17.1%}" if "routing_changed" in row else ""
        print(f"{name:10} {row['kl']:7.4f} {row['top_token_agreement']:15.1%}{routing}")


def print_merge(out: Path, report: dict[str, Any]) -> None:
    if "update_kept" not in report:
        print(f"{out}: merged, but the adapter's update is zero")
    elif "kl" in report:
        print_fidelity(report, "the base with its adapter", "base")
        kept = (
            f"{report['effect_kept']:.1%} of the adapter's effect survived rounding"
            if "effect_kept" in report
            else ""
        )
        print(f"{out}: {kept or 'merged, but the adapter has no effect on the held-out text'}")
    else:
        print_layers(report, update_kept="update kept", update_noise="noise added")
        kept, noise = report["update_kept"], report["update_noise"]
        print(
            f"{out}: {kept:.1%} of the update survived rounding, which added noise {noise:.2f} times its size"
        )
