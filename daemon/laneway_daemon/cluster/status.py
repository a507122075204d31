"""The statuses of a cluster's replicas are merged into one. Ray plays no part here."""

from collections.abc import Mapping

from msgspec.structs import astuple, replace

from laneway_abi.protocol.records import LaneStatus, Status, Totals, WorkerStatus


def merge_statuses(by_replica: Mapping[str, Status]) -> Status:
    """Return the cluster's status, in which every worker has a number of its own.

    Workers are numbered in the order of their replicas' ids, so the numbers hold from one call to
    the next. Process ids would not do, since replicas on different machines can have the same one.
    """
    statuses = [by_replica[replica] for replica in sorted(by_replica)]
    workers: list[WorkerStatus] = []
    lanes: list[LaneStatus] = []
    for status in statuses:
        lanes += (replace(lane, worker=len(workers) + lane.worker) for lane in status.lanes)
        workers += status.workers
    return replace(
        max(statuses, key=lambda status: status.ready),
        queued=sum(status.queued for status in statuses),
        lanes=lanes,
        workers=workers,
        totals=Totals(*map(sum, zip(*(astuple(s.totals) for s in statuses), strict=True))),
    )
