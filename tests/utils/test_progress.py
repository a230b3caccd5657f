import logging

import pytest

from daod.utils.progress import TO_STDERR, console_output, track_progress

logger = logging.getLogger("daod.example")


def write_output():
    logger.info("status\x1b")
    logger.info("note", extra=TO_STDERR)
    logger.warning("problem")
    with track_progress("image", 1) as report_progress:
        report_progress(1, "")


def test_console_output_separates_stdout_stderr_and_warnings(capsys, caplog):
    with console_output(quiet=False), console_output(quiet=False):
        write_output()
    stdout, stderr = capsys.readouterr()
    assert stdout == "status\\x1b\n"
    assert stderr.startswith("note\nimage 1/1")
    assert caplog.messages == ["problem"]
    assert not logging.getLogger("daod").handlers


@pytest.mark.parametrize(("quiet", "rank"), [(True, "0"), (False, "1")])
def test_quiet_or_secondary_rank_keeps_only_warnings(capsys, caplog, monkeypatch, quiet, rank):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", rank)
    with console_output(quiet=quiet), console_output(quiet=False):
        write_output()
    assert capsys.readouterr() == ("", "")
    assert caplog.messages == ["problem"]
