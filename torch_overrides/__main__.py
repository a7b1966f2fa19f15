"""``python -m torch_overrides status`` and ``check``."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence

from . import __version__, status
from .patching.activation import import_fsdp
from .patching.catalog import OVERRIDES


def print_status(as_json: bool) -> int:
    import_fsdp()
    torch_version = str(sys.modules["torch"].__version__)
    found = status()
    if as_json:
        overrides = {
            override.name: {
                "active": found[override.name].active,
                "state": found[override.name].state,
                "reason": found[override.name].reason,
                "summary": override.symptom,
            }
            for override in OVERRIDES
        }
        report = {"version": __version__, "torch": torch_version, "overrides": overrides}
        print(json.dumps(report, indent=2))
        return 0
    print(f"torch_overrides {__version__} on torch {torch_version}")
    for override in OVERRIDES:
        state, reason = found[override.name].state, found[override.name].reason
        why_not = f" ({reason})" if reason else ""
        print(f"{override.name:18} {state:12} for: {override.symptom}{why_not}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_overrides")
    commands = parser.add_subparsers(dest="command", required=True)
    status_parser = commands.add_parser(
        "status", help="list each override, and why it is not active"
    )
    status_parser.add_argument("--json", action="store_true", help="print JSON")
    check_parser = commands.add_parser(
        "check", help="reproduce the faults on two local ranks, without and with the patches"
    )
    check_parser.add_argument(
        "--device", type=lambda name: name.strip().lower(), choices=["cpu", "cuda"], default="cpu"
    )
    arguments = parser.parse_args(argv)
    if arguments.command == "status":
        return print_status(arguments.json)
    from .selfcheck import check

    return check(arguments.device)


if __name__ == "__main__":
    sys.exit(main())
