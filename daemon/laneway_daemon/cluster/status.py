"""The statuses of a cluster's replicas are merged into one. Ray plays no part here."""

from collections.abc import Mapping

from msgspec.structs import astuple, replace

from laneway_abi.protocol.records import LaneStatus, Status, Totals, WorkerStatus


def merge_statuses(by_replica: Mapping[str, Status]) -> Status:
    """Merge the statuses of one or more replicas, given by replica id, into the cluster's.

    Workers and lanes are joined, `queued` and `totals` are summed, and the rest comes from one
    replica, a ready one if possible. Workers are renumbered in the order of replica ids, so the
    numbers hold between calls; process ids could repeat across machines.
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
