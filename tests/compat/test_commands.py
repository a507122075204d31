"""A script written for a release works with today's commands."""

import pytest

from tests.compat import commands
from tests.compat.comparison import assert_kept, shape
from tests.compat.releases import for_each, launch


@for_each("command", lambda release: release.command_lines.COMMANDS)
def test_a_command_keeps_its_flags_and_their_defaults(release, command, tmp_path):
    recorded = release.record("commands")["help"][command]
    assert_kept({command: recorded}, {command: commands.describe_command(command, tmp_path)})


@for_each("line", lambda release: release.command_lines.QUICK)
def test_a_command_line_exits_as_it_did(release, daemon, line):
    ran = commands.run_beside(daemon, line)
    assert ran.returncode == release.command_lines.QUICK[line], ran.stderr


@pytest.mark.compat
@for_each("line", lambda release: release.command_lines.SLOW)
def test_a_slower_command_line_exits_as_it_did(release, daemon, line):
    ran = commands.run_beside(daemon, line)
    assert ran.returncode == release.command_lines.SLOW[line], ran.stderr


@pytest.mark.compat
def test_the_benchmark_takes_its_flags_and_writes_its_files(release, daemons):
    daemon = release.prepare(daemons, vocab_size=32768)  # its prompts need a real vocabulary's size
    ran = commands.run_beside(launch(daemon).wait_ready(), release.command_lines.BENCH)
    assert ran.returncode == 0, ran.stderr
    written = {path.name for path in (daemon.folder / "bench").iterdir()}
    assert written >= {"results.json", "chart.svg"}


def test_the_status_as_json_keeps_its_keys(release, daemon):
    assert_kept(release.record("commands")["status"], shape([commands.status_json(daemon)]))
