"""`autotune export`: write the cache's winners as a file to deploy."""

import argparse
import sys
from pathlib import Path
from typing import Any

from autotune.base import settings
from autotune.base.errors import BadInput


def add_to(commands: Any) -> None:
    summary = "write the cache's winners as a tuned file, for AUTOTUNE_CONFIGS"
    parser = commands.add_parser("export", help=summary, description=summary)
    parser.add_argument("out", metavar="OUT", type=Path, help="a .csv, .tsv or .json file")
    parser.add_argument("--kernel", metavar="NAME", help="only this kernel")
    parser.add_argument("--append", action="store_true", help="merge with the rows that OUT already has")
    parser.add_argument("--format", metavar="vllm", help="fused_moe's results as vLLM's files; OUT may be a folder")
    add_max_configs(parser)
    parser.set_defaults(run=run)


def add_max_configs(parser: argparse.ArgumentParser) -> None:
    def positive(text: str) -> int:
        if not text.isdecimal() or int(text) < 1:
            raise argparse.ArgumentTypeError(f"must be a whole number, at least 1; got {text!r}")
        return int(text)

    summary = "keep for each kernel only the K configs that serve its shapes best"
    parser.add_argument("--max-configs", metavar="K", type=positive, help=summary)


def run(arguments: argparse.Namespace) -> int:
    from autotune.batch import max_configs
    from autotune.store.tuned_files import export, formats

    if arguments.format and arguments.max_configs:
        raise BadInput(f"--max-configs cannot be used with --format {arguments.format}")
    if arguments.format:
        from autotune.batch import loading

        for path in loading.layout(arguments.format)(arguments.out, export.winners(arguments.kernel), arguments.append):
            print(f"Wrote {path}")
        return 0
    formats.require_suffix(arguments.out)
    stored = export.stored(arguments.kernel)
    entries = [entry for entry in stored if entry.winner is not None]
    if not entries:
        print(f"autotune export: the cache in {settings.cache_dir()} has no winners", file=sys.stderr)
    kept = max_configs.choose(entries, arguments.max_configs) if arguments.max_configs else None
    # An empty cache more often means the wrong folder than a wish to empty the file.
    rows = export.export(arguments.out, stored, append=arguments.append or not entries, kept=kept)
    print(f"Exported {len(entries)} winners. {arguments.out} has {rows} rows.")
    return 0
