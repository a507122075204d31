"""A user service's full sandbox needs user namespaces, and some machines do not allow them."""

import ctypes
import os
from pathlib import Path

APPARMOR_SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_PR_CAPBSET_DROP, _CAP_CHOWN = 24, 0


def available_to_services() -> bool:
    """Return whether this user's systemd services can use user namespaces for their sandbox."""
    return not restricted_by_apparmor() and _child_can_sandbox_itself()


def restricted_by_apparmor() -> bool:
    """Return whether AppArmor restricts user namespaces, as it does on Ubuntu 24.04.

    A trial cannot tell, since this command may inherit the profile of a program that is exempt,
    such as an editor with a terminal in it.
    """
    try:
        return APPARMOR_SWITCH.read_text().strip() != "0"
    except OSError:
        return False


def _child_can_sandbox_itself() -> bool:
    """Return whether a forked child can make user and mount namespaces, and drop a capability.

    Those are systemd's steps. The first alone is not enough, since a policy may allow the namespace
    and deny all use of it.
    """
    libc = ctypes.CDLL(None)
    if (child := os.fork()) == 0:
        failed = (
            libc.unshare(_CLONE_NEWUSER)
            or libc.unshare(_CLONE_NEWNS)
            or libc.prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(_CAP_CHOWN))
        )
        os._exit(1 if failed else 0)
    return os.waitpid(child, 0)[1] == 0
