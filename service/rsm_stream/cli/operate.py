"""The commands that inspect or repair graphs on Kafka and Redis: status, verify, rebuild and resume."""

import sys
from collections.abc import Awaitable, Callable
from typing import Any
lazy import asyncio

import click
import msgspec

from rsm_stream.cli.options import add_config_option, add_settings_options
from rsm_stream.errors import RsmError
from rsm_stream.settings import ConnectionSettings, ServiceSettings
lazy from rsm_stream.backends.base import StateStore
lazy from rsm_stream.backends.kafka.backend import KafkaRedisBackend
lazy from rsm_stream.backends.kafka.event_log import KafkaEventLog
lazy from rsm_stream.engine.live_accuracy import Accuracy, HitCounts
lazy from rsm_stream.streaming import admin
lazy from rsm_stream.streaming.runtime import Runtime

_MAX_LISTED_CLASS_COUNT = 20
_MAX_LISTED_MISMATCH_COUNT = 20
_HIT_COUNT_FIELDS = ("checked", "correct", "share", "recent_checked", "recent_correct", "recent_share")


def format_status_json(status: admin.CheckpointStatus) -> bytes:
    classes = {
        name: msgspec.structs.asdict(counts)
        | {"recall": _get_hit_fields(counts.recall), "precision": _get_hit_fields(counts.precision)}
        for name, counts in sorted(status.accuracy.classes.items())
    }
    return msgspec.json.encode(
        vars(status) | {"accuracy": _get_hit_fields(status.accuracy.overall) | {"classes": classes}}
    )


def format_status_text(status: admin.CheckpointStatus) -> str:
    age = "none complete yet" if status.checkpoint_age_s is None else f"{status.checkpoint_age_s:,.1f} s ago"
    lines = [
        f"graph {status.graph}",
        f"  lag         {status.lag:,} events, {'at rest' if status.at_rest else 'not at rest'}",
        f"  checkpoint  {age}",
        f"  size        {status.nodes:,} nodes, {status.edges:,} edges, {status.labels:,} labels",
        f"  model       number {status.model_id}, {status.classes} classes",
    ]
    if excluded := status.excluded_classes:
        names = ", ".join(map(_escape_label, excluded[:_MAX_LISTED_CLASS_COUNT]))
        suffix = ", ... (--json lists all)" if len(excluded) > _MAX_LISTED_CLASS_COUNT else ""
        lines.append(f"  excluded    {len(excluded)} classes past max_scores are never predicted: {names}{suffix}")
    lines += (f"  warning     {warning}" for warning in status.topic_warnings)
    return "\n".join(lines + _format_accuracy_lines(status.accuracy))


def _format_accuracy_lines(accuracy: Accuracy) -> list[str]:
    if not accuracy.overall.checked:
        return ["  accuracy    no label has come yet for a node with a predicted one"]
    rows = [("class", "recall", "precision", "abstained", "unpredicted")]
    for name, counts in sorted(accuracy.classes.items()):
        shares = _format_hits(counts.recall), _format_hits(counts.precision)
        rows.append((_escape_label(name), *shares, f"{counts.abstained:,}", f"{counts.unpredicted:,}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in rows]
    return [f"  accuracy    {_format_hits(accuracy.overall)}", *(f"    {line}" for line in table)]


def _escape_label(name: str) -> str:
    """A label is user input, and may contain terminal control codes."""
    return name if name.isprintable() else repr(name)


def _format_hits(hits: HitCounts) -> str:
    if not hits.checked:
        return "-"
    recent = f" (last {hits.recent_checked}: {hits.recent_share:.1%})" if hits.recent_checked < hits.checked else ""
    return f"{hits.share:.1%} of {hits.checked:,}{recent}"


def _get_hit_fields(hits: HitCounts) -> dict[str, Any]:
    return {name: getattr(hits, name) for name in _HIT_COUNT_FIELDS}


def _run_for_each_graph(
    connections: ConnectionSettings, action: Callable[[str, KafkaEventLog, StateStore], Awaitable[None]]
) -> None:
    """Run `action` on every graph of `connections`, then exit with status 1 if any failed."""

    async def run() -> bool:
        backend, has_failed = KafkaRedisBackend(connections, ServiceSettings()), False
        for graph in connections.graph:
            event_log = backend.get_event_log(graph)
            try:
                await action(graph, event_log, backend.get_state_store(graph))
            except RsmError as error:
                click.echo(f"Error: {error}", err=True)
                has_failed = True
            finally:
                await event_log.close()
        await backend.close()
        return has_failed

    sys.exit(1 if asyncio.run(run()) else 0)


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object per graph.")
@add_settings_options("connections", ConnectionSettings)
@add_config_option
def status(connections: ConnectionSettings, as_json: bool) -> None:
    """Show each graph's lag, size, model and live accuracy."""

    async def print_status(graph: str, event_log: KafkaEventLog, store: StateStore) -> None:
        result = await admin.read_status(graph, event_log, store, Runtime())
        result.topic_warnings = await event_log.find_configuration_problems()
        click.echo(format_status_json(result) if as_json else format_status_text(result))

    _run_for_each_graph(connections, print_status)


@click.command()
@click.option("--wait-s", default=60.0, show_default=True, help="How long to wait for a graph to come to rest.")
@add_settings_options("connections", ConnectionSettings)
@add_config_option
def verify(connections: ConnectionSettings, wait_s: float) -> None:
    """Check the stored predictions against the topic and against a recomputation. Exit 1 if they differ."""

    async def verify_graph(graph: str, event_log: KafkaEventLog, store: StateStore) -> None:
        result = await admin.verify_predictions(
            graph, event_log, store, Runtime(), event_log.read_latest_predictions, wait_s
        )
        if result.mismatches:
            click.echo("\n".join(result.mismatches[:_MAX_LISTED_MISMATCH_COUNT]))
            raise RsmError(
                f"graph {graph} has {len(result.mismatches):,} faults. 'rsm rebuild' makes it again from its events."
            )
        click.echo(
            f"graph {graph}: {result.node_count:,} predictions equal the topic's, "
            f"and are within {result.max_difference:.4f} of a recomputation"
        )

    _run_for_each_graph(connections, verify_graph)


@click.command()
@click.option("--accept-loss", is_flag=True, help="Go on although the topic has dropped its first events.")
@click.confirmation_option(prompt="Drop the stored state, and make it again from the events topic?")
@add_settings_options("connections", ConnectionSettings)
@add_config_option
def rebuild(connections: ConnectionSettings, accept_loss: bool) -> None:
    """Drop a graph's stored state, so that its worker makes it again from the events topic."""

    async def rebuild_graph(graph: str, event_log: KafkaEventLog, store: StateStore) -> None:
        offset_count = await admin.rebuild_graph(graph, event_log, store, accept_loss)
        click.echo(f"graph {graph}: dropped; its worker will read {offset_count:,} events and publish every node again")

    _run_for_each_graph(connections, rebuild_graph)


@click.command()
@click.option("--skip", type=click.IntRange(0), default=0, help="Also pass over this many offsets.")
@click.option("--partition", type=click.IntRange(0), default=0, help="The partition to skip in.  [default: 0]")
@add_settings_options("connections", ConnectionSettings)
@add_config_option
def resume(connections: ConnectionSettings, skip: int, partition: int) -> None:
    """Keep a refused graph's state, go on from the events that its topics have, and confirm a shorter retention."""

    async def resume_graph(graph: str, event_log: KafkaEventLog, store: StateStore) -> None:
        for (topic, number), offset in (await admin.resume_graph(graph, event_log, store, skip, partition)).items():
            click.echo(f"graph {graph}: its worker will read {topic}[{number}] from offset {offset:,}")
        if (retention := await admin.confirm_retention(store)) is not None:
            click.echo(f"graph {graph}: confirmed {retention}; its worker will delete what is older")

    _run_for_each_graph(connections, resume_graph)
