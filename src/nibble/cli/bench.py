"""`nibble bench`: each benchmark measures nibble beside a peer, in one run."""

import typer

bench = typer.Typer(help="Measure a part of nibble beside its peer.", no_args_is_help=True)
