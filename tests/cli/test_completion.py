import pytest

from processes import run_rsm


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [("rsm ser", "serve"), ("rsm serve --log-f", "--log-format"), ("rsm serve --log-format j", "json")],
)
def test_the_shell_completes_commands_flags_and_choices(command_line, expected):
    environment = {
        "_RSM_COMPLETE": "bash_complete",
        "COMP_WORDS": command_line,
        "COMP_CWORD": str(command_line.count(" ")),
    }
    assert run_rsm(env=environment).stdout == f"plain,{expected}\n"
