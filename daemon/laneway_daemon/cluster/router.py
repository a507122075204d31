"""Ray asks the router to choose a replica for each request. One runs in each gateway."""

from typing import Any

from ray.serve.request_router import RequestRouter

from laneway_daemon.cluster.prefixes import PrefixHashes, ReplicaChooser


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    """This Ray Serve request router sends a request to a replica that has seen its prompt prefix.

    One runs in each gateway, and leaves the decision to a `ReplicaChooser`.
    """

    def initialize_state(self, room: int, alone: bool) -> None:
        """Make the `ReplicaChooser`. Ray passes the deployment's `request_router_kwargs` here."""
        self._chooser: ReplicaChooser[Any] = ReplicaChooser(room, alone=alone)

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        """Return the lists of replicas for Ray to try in order: the chosen one, and then all.

        With no `pending_request`, there is only the list of all.
        """
        if not pending_request:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        loads = {each: self.replica_queue_len_cache.get(each) or 0 for each in replicas}
        chosen = self._chooser.choose(pending_request.kwargs.get("prefixes", PrefixHashes()), loads)
        return [[replicas[chosen]], candidate_replicas]
