"""A branch's job, between the worker pool's events and its controller's rounds."""

import asyncio
from unittest.mock import MagicMock

import pytest

from laneway_abi.errors import WorkerFailed
from laneway_abi.protocol.options import Options
from laneway_abi.protocol.requests import Ticket
from laneway_daemon.controllers.branch import Branch, ReplyLimits
from laneway_daemon.controllers.branch_jobs import BranchJobs
from laneway_daemon.text.reply import ReplyText
from laneway_daemon.workers.rings import LaneOutput


def test_a_failure_is_not_lost_behind_a_token_that_waits_for_another_branch():
    async def main():
        workers, ticket = MagicMock(), Ticket("", [5], 1, 0, 9)
        handle = MagicMock(arrived_s=0.0, model=MagicMock(vocabulary_size=9, workers=workers))
        jobs = BranchJobs(handle, ticket, Options(samplers=[]))
        jobs.masks = MagicMock()
        jobs.replace_job(branch := Branch([5], ReplyText([], []), ReplyLimits(9, 99, [2], [])))
        _, listener = workers.add.call_args.args
        listener.on_output(LaneOutput([7], [], [], [], None, ""))
        listener.on_failure(WorkerFailed("it kills workers"))
        assert await jobs.wait_for_draw(branch) == 7
        with pytest.raises(WorkerFailed):
            jobs.allow_draw(branch, MagicMock())

    asyncio.run(main())
