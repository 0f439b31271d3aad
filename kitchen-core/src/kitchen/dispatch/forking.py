"""The lock under which the core changes what all threads share, such as the list of plugins.

A DataLoader starts its workers with `fork`, and a child has only the thread that forked. So a fork
waits for this lock: the child would otherwise find it held for ever, and the change half made.
There is just one, because a fork would have to take several in an order that suits every holder.
"""

from __future__ import annotations

import os
import threading

lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
