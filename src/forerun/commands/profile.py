"""Measuring the machines at hand, or describing others, for `forerun plan`."""

import logging
from dataclasses import replace
from typing import Any

from forerun.console.messages import show_messages
from forerun.files.atomic import check_outputs
from forerun.files.errors import UserError
from forerun.planning import hardware
from forerun.planning.nccl_tests import GPUS_PER_NODE, read_tests, with_tests
from forerun.planning.profile import Profile, to_json, write_profile
from forerun.settings.planning import ProfileSettings

logger = logging.getLogger(__name__)


def profile(settings: ProfileSettings) -> dict[str, Any]:
    """Write a profile to `settings.output`, on rank 0's node, and return its content."""
    show_messages()
    if settings.network:
        hardware.network_links(settings.network)  # to be refused before anything is measured
    if settings.measures:
        return _measure(settings)
    _check_output(settings)
    return _write(_from_data_sheet(settings), settings)


def _measure(settings: ProfileSettings) -> dict[str, Any]:
    # A run imports all of `train`, so the memory that this measures must include it.
    from forerun.commands.train import start_workers
    from forerun.planning.profiler import measure_profile
    from forerun.training.ranks import join_ranks

    if result := start_workers("profile", settings):
        return result
    with join_ranks(settings, "lower --seconds, which sets how large the shapes get") as context:
        context.comm.on_rank0(lambda: _check_output(settings))
        measured = measure_profile(settings, context)
        return dict(context.comm.broadcast_from_rank0(lambda: _write(measured, settings)))


def _check_output(settings: ProfileSettings) -> None:
    check_outputs([settings.output], overwrite=settings.overwrite, inputs=settings.nccl_tests)


def _write(content: Profile, settings: ProfileSettings) -> dict[str, Any]:
    if settings.network:
        content = replace(content, between=hardware.network_links(settings.network))
    write_profile(settings.output, content)
    return to_json(content)


def _from_data_sheet(settings: ProfileSettings) -> Profile:
    tests = [test for path in settings.nccl_tests for test in read_tests(path)]
    gpu = settings.hardware or hardware.gpu_named(" ".join(test.device for test in tests))
    if gpu is None:
        known = "|".join(hardware.GPUS)
        cause = f"names no GPU that forerun has figures for; add --hardware {known}"
        raise UserError(cause, settings.nccl_tests[0])
    for test in tests:
        logger.info("%s: %s on %d ranks of %d nodes.", test.path, test.kind, test.ranks, test.nodes)
        if not (test.hosts or test.logged_nodes):
            logger.warning(
                "%s has no `Rank` lines, so its %d ranks follow from the bus bandwidth and are "
                "taken to be on %d node(s) of up to %d GPUs; if not, give the whole output",
                *(test.path, test.ranks, test.nodes, GPUS_PER_NODE),
            )
    return with_tests(hardware.described(gpu), tests)
