"""The plain model's settings, as flags and as keywords."""

import click
import pytest
from click.testing import CliRunner

from rsm_stream import Classifier
from rsm_stream.cli.options import add_settings_options
from rsm_stream.settings import GraphSettings


@click.command()
@add_settings_options("settings", GraphSettings)
def print_settings(settings):
    click.echo(repr((settings.alpha, settings.graphlets, settings.node_norm)))


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ([], {}, (None, None, None)),
        (["--alpha", "0", "--no-graphlets", "--node-norm", "none"], {}, (0.0, False, "none")),
        ([], {"RSM_ALPHA": "0.25", "RSM_GRAPHLETS": "true", "RSM_NODE_NORM": "L1"}, (0.25, True, "l1")),
    ],
)
def test_unset_options_default_to_none(flags, variables, expected):
    assert CliRunner().invoke(print_settings, flags, env=variables).output.strip() == repr(expected)


def test_invalid_value_or_name_is_rejected():
    assert "--alpha" in CliRunner().invoke(print_settings, ["--alpha", "2"]).stderr
    with pytest.raises(ValueError, match="hops"):
        Classifier(model="rsm-plain", hops=0)
    with pytest.raises(TypeError, match="alfa is not a setting"):
        Classifier(alfa=1)
