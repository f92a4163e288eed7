import logging

from forerun.console.messages import _StderrHandler, warnings_muted


def test_warnings_stay_muted_until_the_outer_block_ends(capsys):
    def warn(text):
        _StderrHandler().handle(logging.makeLogRecord({"levelno": logging.WARNING, "msg": text}))

    with warnings_muted():
        with warnings_muted():
            warn("inner")
        warn("outer")
    warn("after")
    shown = capsys.readouterr().err
    assert "after" in shown and "inner" not in shown and "outer" not in shown
