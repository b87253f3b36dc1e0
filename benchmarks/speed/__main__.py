"""The command `python -m speed MODE SHAPE`."""

import click

from speed.comparison import MODES, print_comparison
from speed.workload import SHAPES


@click.command()
@click.argument("mode", type=click.Choice(list(MODES)))
@click.argument("shape", type=click.Choice(list(SHAPES)))
@click.option("--seed", type=click.IntRange(min=0), default=0, envvar="SEED", help="Seed of the graph and its events.")
def main(mode: str, shape: str, seed: int) -> None:
    """Compare throughput with a baseline. The shape `small` is only a smoke test.

    \b
    engine   Classifier.apply, median of the last 40 batches of 1,000 events, against incremental GraphSAGE
    stream   Classifier.apply, mean of all batches including refits, against incremental GraphSAGE
    service  rsm serve draining a backlog on a temporary Kafka and Redis, against a relay with no model
    """
    print_comparison(mode, shape, seed)


main()
