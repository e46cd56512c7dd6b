"""The flags that `schedule` and `size` share, and the plan of one step under them."""

import argparse
import json
from pathlib import Path
from typing import Any

import packing
from packing._cli.source import refuse_flags

_WITHOUT_GROUPS = {"objective": "lockstep", "shortfall": "error", "order": "costliest"}


def add_arguments(group: Any) -> None:
    for flag, meaning in (
        ("--multiple-of", "each rank's count of micro-batches is a multiple of this"),
        ("--min-microbatches", "the fewest micro-batches per rank"),
    ):
        group.add_argument(flag, type=int, default=1, metavar="N", help=f"{meaning} (default: 1)")
    costs = group.add_mutually_exclusive_group()
    costs.add_argument(
        "--cost",
        type=_cost,
        default=packing.Cost(),
        metavar="A,B",
        help="an item of length L costs A*L + B*L**2 (default: 1,0)",
    )
    costs.add_argument("--config", metavar="JSON", help="take the cost from a model's config.json")
    for name, other, meaning in (
        (
            "objective",
            "total",
            "whether ranks meet after each micro-batch (the default) or once per step",
        ),
        ("shortfall", "empty", "with too few items, fail (the default) or leave slots empty"),
        ("order", "pipeline", "the costliest first (the default), or the cheapest at both ends"),
    ):
        default = _WITHOUT_GROUPS[name]
        group.add_argument(f"--{name}", choices=(default, other), default=default, help=meaning)
    group.add_argument(
        "--max-cp", type=int, metavar="N", help="divide a micro-batch among up to N ranks"
    )
    group.add_argument("--min-cp", type=int, metavar="N", help="and among at least N (default: 1)")
    group.add_argument(
        "--communication",
        type=float,
        metavar="X",
        help="with --max-cp, the cost of passing a token on, in the cost's unit (default: 0)",
    )


def _cost(text: str) -> packing.Cost:
    try:
        linear, quadratic = map(float, text.split(","))
        return packing.Cost(linear, quadratic)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not two numbers from 0 up, such as 24576,1"
        ) from None


def read_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options of `schedule`, or with `--max-cp` of `context_schedule`."""
    settings = {name: getattr(arguments, name) for name in ("multiple_of", "min_microbatches")}
    settings["cost"] = arguments.cost if arguments.config is None else _model_cost(arguments.config)
    if arguments.max_cp is None:
        if arguments.min_cp is not None or arguments.communication is not None:
            raise packing.PackingError("--min-cp and --communication need --max-cp")
        return {**settings, **{name: getattr(arguments, name) for name in _WITHOUT_GROUPS}}
    refuse_flags(arguments, "--max-cp", "together", "classes", "limit", "padded", "share_prefixes")
    for name, default in _WITHOUT_GROUPS.items():
        if (given := getattr(arguments, name)) != default:
            raise packing.PackingError(f"--{name} {given} cannot be combined with --max-cp")
    least = 1 if arguments.min_cp is None else arguments.min_cp
    groups = {
        "min_cp": least,
        "max_cp": arguments.max_cp,
        "communication": arguments.communication or 0,
    }
    return {**settings, **groups}


def _model_cost(path: str) -> packing.Cost:
    file = Path(path) / "config.json" if Path(path).is_dir() else Path(path)
    try:
        return packing.Cost.from_config(json.loads(file.read_bytes()))
    except (ValueError, RecursionError) as error:
        reason = str(error).replace("Cost(linear, quadratic)", "--cost A,B")
        raise packing.PackingError(f"--config {file} is no model's config: {reason}") from None


def plan_step(planned: Any, capacity: int, ranks: int, **settings: Any) -> Any:
    if "max_cp" not in settings:
        return packing.schedule(planned, capacity, ranks=ranks, **settings)
    settings["max_cp"] = min(settings["max_cp"], ranks)
    return packing.context_schedule(planned, capacity, ranks=ranks, **settings)
