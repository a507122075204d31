"""How a gateway joins its replicas' statuses."""

from laneway import LaneStatus, Status, WorkerStatus
from laneway_daemon.cluster.status import merge_statuses


def replica(*worker_pids):
    """Return a status with one lane on each worker, whose prompt is as long as the worker's pid."""
    workers = [WorkerStatus(pid, True, True, 0, "", 1, 1, 0, 0, 0, 0) for pid in worker_pids]
    lanes = [LaneStatus(i, "normal", "decode", pid, 0, 0) for i, pid in enumerate(worker_pids)]
    return Status(True, "", "", 1, "model", "q8", lanes=lanes, workers=workers)


def test_each_lane_names_its_own_worker_in_whatever_order_the_replicas_answer():
    a, b = replica(10, 11), replica(20, 21)  # both daemons have pid 1, as in two containers
    status = merge_statuses({"a": a, "b": b})
    assert [status.workers[lane.worker].pid for lane in status.lanes] == [10, 11, 20, 21]
    assert merge_statuses({"b": b, "a": a}) == status
