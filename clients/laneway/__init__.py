"""This package is the client of a Laneway daemon, which `laneway serve` starts.

Begin with `connect`, or with `connect_async` under asyncio:

    with laneway.connect() as client:
        for delta in client.chat([{"role": "user", "content": "Hello"}]):
            print(delta.text, end="")
"""

import importlib
from typing import TYPE_CHECKING

from laneway_abi.errors import (
    ContextExceeded,
    ControllerFailed,
    Error,
    Forbidden,
    InvalidRequest,
    ModelNotFound,
    Overloaded,
    ShuttingDown,
    Unavailable,
    Unsupported,
    WorkerFailed,
)
from laneway_abi.versions import RELEASE

if TYPE_CHECKING:
    from laneway._async import AsyncClient, AsyncConversation, AsyncStream, connect_async
    from laneway._branches import Branch
    from laneway._replies import Delta, Result
    from laneway._sync import Client, Conversation, Stream, connect
    from laneway_abi.protocol.records import (
        Hit,
        LaneStatus,
        ModelStatus,
        ModelSummary,
        Resources,
        Status,
        StorageWrite,
        TokenLogprob,
        ToolCallDelta,
        Totals,
        Usage,
        WorkerStatus,
        WorkerUse,
    )
    from laneway_abi.protocol.requests import ToolCall
else:

    def __getattr__(name: str) -> object:
        """Import a public name on its first use.

        `laneway serve` needs none of these names, and few programs need asyncio.
        """
        if name in __all__:
            for module in (
                "laneway_abi.protocol.records",
                "laneway._replies",
                "laneway._sync",
                "laneway._async",
            ):
                if value := getattr(importlib.import_module(module), name, None):
                    return value
        raise AttributeError(f"module 'laneway' has no attribute {name!r}")


__version__ = RELEASE

__all__ = [
    "AsyncClient",
    "AsyncConversation",
    "AsyncStream",
    "Branch",
    "Client",
    "ContextExceeded",
    "ControllerFailed",
    "Conversation",
    "Delta",
    "Error",
    "Forbidden",
    "Hit",
    "InvalidRequest",
    "LaneStatus",
    "ModelNotFound",
    "ModelStatus",
    "ModelSummary",
    "Overloaded",
    "Resources",
    "Result",
    "ShuttingDown",
    "Status",
    "StorageWrite",
    "Stream",
    "TokenLogprob",
    "ToolCall",
    "ToolCallDelta",
    "Totals",
    "Unavailable",
    "Unsupported",
    "Usage",
    "WorkerFailed",
    "WorkerStatus",
    "WorkerUse",
    "connect",
    "connect_async",
]
