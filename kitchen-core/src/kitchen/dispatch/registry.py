"""Discovery: the ops and plugins of this process, and the state of each backend."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from kitchen.dispatch import forking
from kitchen.dispatch.kernel import API_VERSION, Backend, Candidate, Kernel

if TYPE_CHECKING:
    import pluggy
    import torch

    from kitchen.dispatch.first_use import Ledger
    from kitchen.dispatch.hooks import Tuner
    from kitchen.dispatch.op import Op

Status = Literal["available", "unavailable", "broken", "disabled"]


@dataclass(frozen=True)
class BackendInfo:
    """One plugin, as `kitchen.backends()` lists it.

    `reason` says why it is not available. `devices` is None if it serves all. A plugin that only
    defines ops or hooks has no devices and no priority.
    """

    name: str
    status: Status
    reason: str | None
    distribution: str | None
    version: str | None
    devices: tuple[str, ...] | None
    priority: int | None
    description: str

    @property
    def available(self) -> bool:
        return self.status == "available"


def beats_pytorch(candidate: Candidate) -> bool:
    """Does an installed backend rank this kernel above the plain PyTorch of the reference?"""
    return candidate.priority > 0 and candidate.backend not in builtin


class Plugin:
    """One plugin. It is probed, and asked for its kernels, only when they are needed."""

    def __init__(self, name: str, distribution: str | None, version: str | None) -> None:
        self.name = name
        self.distribution = distribution
        self.version = version
        self.hooks: object = None
        self.backend: Backend | None = None
        self.status: Status = "available"
        self.reason: str | None = None
        self.description = ""
        self.ledgers: dict[torch.device, Ledger] = {}
        self._probed = False
        self._table: dict[Op, list[Candidate]] | None = None
        self._newest_op: Op | None = None  # A later one calls for a new table.

    def serves(self, device_type: str) -> bool:
        """A plugin that never loaded may have been meant for any device."""
        if self.backend is None:
            return self.status != "available"
        return self.backend.devices is None or device_type in self.backend.devices

    def table(self) -> dict[Op, list[Candidate]]:
        """Return its kernels by op. There are none if it is not available."""
        with forking.lock:
            if self._table is None or self._newest_op is not _newest_op:
                self._table, self._newest_op = None, _newest_op
                try:
                    self._table = self._load_table()
                except Exception as error:  # Whatever a plugin raises, the others go on.
                    self._table = {}
                    self.mark_broken(error)
            return self._table

    def _load_table(self) -> dict[Op, list[Candidate]]:
        if self.backend is None or self.status != "available":
            return {}
        if not self._probed:
            reason = self.backend.probe()
            if not isinstance(reason, str | None):
                raise TypeError(f"its probe must return None or a reason, but gave {reason!r}")
            if reason is not None:
                self.status, self.reason = "unavailable", reason
                return {}
            self.description = self.backend.describe()
            self._probed = True
        return self._gather(self.backend)

    @property
    def is_offline(self) -> bool:
        """Is it unavailable, and yet able to say what it would do where it is available?"""
        if self.backend is None or not self.backend.offline:
            return False
        self.table()
        return self.status == "unavailable"

    def offline_table(self) -> dict[Op, list[Candidate]]:
        """Like `table`, but with the kernels of a backend that `is_offline`. Never run those."""
        with forking.lock:
            if self.backend is not None and self.is_offline:
                try:
                    return self._gather(self.backend)
                except Exception as error:  # Whatever a plugin raises, the others go on.
                    self.mark_broken(error)
                    forget_choices()
            return self.table()

    def kernels_on(self, device_type: str, offline: bool = False) -> list[Candidate]:
        table = self.offline_table() if offline else self.table()
        return [c for row in table.values() for c in row if c.serves(device_type)]

    @staticmethod
    def _gather(backend: Backend) -> dict[Op, list[Candidate]]:
        table: dict[Op, list[Candidate]] = {}
        kernels = backend.kernels()
        if not isinstance(kernels, Iterable):
            raise TypeError(f"its `kernels` must return a list of Kernel, but gave {kernels!r}")
        for kernel in kernels:
            if not isinstance(kernel, Kernel):
                raise TypeError(f"its kernels must be of type Kernel, but one is {kernel!r}")
            candidate = Candidate(backend, kernel)
            siblings = table.setdefault(kernel.op, [])
            if any(_clash(sibling, candidate) for sibling in siblings):
                raise ValueError(f"two kernels for {kernel.op.name} are named {candidate.name}")
            siblings.append(candidate)
        return table

    def mark_broken(self, error: Exception) -> None:
        self.status, self.reason = "broken", f"{type(error).__name__}: {error}"
        warnings.warn(
            f"Kitchen's plugin {self.name!r} is broken and will not be used: {self.reason}",
            RuntimeWarning,
            stacklevel=2,
        )

    def info(self) -> BackendInfo:
        self.table()
        backend = self.backend
        return BackendInfo(
            name=self.name,
            status=self.status,
            reason=self.reason,
            distribution=self.distribution,
            version=self.version,
            devices=backend.devices if backend else (),
            priority=backend.priority if backend else None,
            description=self.description,
        )


def _clash(first: Candidate, second: Candidate) -> bool:
    """Two kernels for one op may share a name only if they share no device."""
    apart = first.devices is not None and not any(map(second.serves, first.devices))
    return first.name == second.name and not apart


#: Every op, by name.
ops: dict[str, Op] = {}
_newest_op: Op | None = None

#: The core's own plugins: name -> module. They need no entry point, so a source tree works too.
builtin: dict[str, str] = {}

#: The plugin that follows `kitchen tune`. It is there only if there is a file for it to read.
TUNING = "tuning"
# It is of a layer above this one, so only a process with such a file imports it.
_TUNING_MODULE = "kitchen.tuning.plugin"
_CORE = "kitchen-core"
_HOOKS = ("kitchen_backend", "kitchen_ops", "kitchen_select")

_plugins: list[Plugin] = []
_manager: pluggy.PluginManager | None = None


def add_op(op: Op) -> None:
    """This takes no lock: its holder may be waiting to import the module that defines the op."""
    global _newest_op
    ops[op.name] = _newest_op = op
    if _manager is not None:
        forget_choices()


def forget_choices() -> None:
    for op in list(ops.values()):
        op.routes.clear()
        op.forget_choices()


def names_in(variable: str) -> list[str]:
    """Return the comma-separated names in an environment variable."""
    return [name.strip() for name in os.environ.get(variable, "").split(",") if name.strip()]


def manager() -> pluggy.PluginManager:
    """Return the plugin manager, after discovering the plugins if that has not happened yet."""
    global _manager
    with forking.lock:
        if _manager is None:
            # Imported here so that `import kitchen` does not pay for them.
            import pluggy

            from kitchen.dispatch import hooks

            _manager = pluggy.PluginManager("kitchen")
            _manager.add_hookspecs(hooks)
            try:
                _discover()
            except BaseException:  # After Ctrl-C, half a list must not pass for the whole.
                _manager = None
                _plugins.clear()
                raise
        return _manager


def plugins() -> list[Plugin]:
    with forking.lock:
        manager()
        return list(_plugins)


def _discover() -> None:
    import importlib_metadata

    from kitchen import _version

    found: list[tuple[Plugin, Callable[[], object]]] = []
    for name, module in builtin.items():
        plugin = Plugin(name, _CORE, _version.__version__)
        found.append((plugin, functools.partial(importlib.import_module, module)))
    for entry in sorted(importlib_metadata.entry_points(group="kitchen"), key=lambda e: e.name):
        origin = (entry.dist.name, entry.dist.version) if entry.dist else (None, None)
        found.append((Plugin(entry.name, *origin), entry.load))
    _load([*found, *_find_tuner()])


def _find_tuner() -> list[tuple[Plugin, Callable[[], object]]]:
    from kitchen import _version
    from kitchen.dispatch import disk

    file, named = disk.tuning_file()
    if file is None or not (named or os.path.exists(file)):
        return []
    plugin = Plugin(TUNING, _CORE, _version.__version__)
    # Reports of `bench` and `verify` repeat this, and a path would name the user.
    plugin.description = "reads the results of `kitchen tune`"
    return [(plugin, lambda: importlib.import_module(_TUNING_MODULE).Tuner(file))]


def tuner() -> Tuner | None:
    """Return the plugin that follows `kitchen tune`, if this process has it."""
    hooks: Any = next((plugin.hooks for plugin in plugins() if _is_tuner(plugin)), None)
    return hooks


def _is_tuner(plugin: Plugin) -> bool:
    return plugin.name == TUNING and plugin.distribution == _CORE


@contextlib.contextmanager
def retuning() -> Iterator[None]:
    """Do without the tuner in a block, and then follow the file as it is by that time."""
    with forking.lock:
        if any(map(_is_tuner, plugins())):
            unregister(TUNING)
    try:
        yield
    finally:
        with forking.lock:
            if not any(map(_is_tuner, _plugins)):  # Another thread may have ended such a block.
                _load(_find_tuner())


def _load(found: list[tuple[Plugin, Callable[[], object]]]) -> None:
    disabled = names_in("KITCHEN_DISABLE")
    for plugin, load in found:
        if plugin.name in disabled:
            plugin.status, plugin.reason = "disabled", "KITCHEN_DISABLE names it"
        else:
            try:
                _attach(plugin, load())
            except Exception as error:  # Whatever a plugin raises, the others go on.
                plugin.mark_broken(error)
        _plugins.append(plugin)
    forget_choices()


def _attach(plugin: Plugin, hooks: Any) -> None:
    """Check a plugin's hooks, and hand them to pluggy."""
    declared = [name for name in _HOOKS if callable(getattr(hooks, name, None))]
    if not declared and getattr(getattr(hooks, "__spec__", None), "_initializing", False):
        raise RuntimeError(
            "its module called or searched the ops while it was being imported, before it had"
            " defined a hook; do that inside `kernels`"
        )
    built_for = getattr(hooks, "KITCHEN_API", None)
    if built_for is None:
        raise RuntimeError(f"it must state `KITCHEN_API = {API_VERSION}`")
    if built_for != API_VERSION:
        raise RuntimeError(
            f"its KITCHEN_API is {built_for!r}, but this core has plugin API {API_VERSION};"
            " install versions that match"
        )
    if not isinstance(hooks, Hashable):
        raise TypeError(f"a plugin must be a module or a hashable object, but is {hooks!r}")
    if any(other.name == plugin.name for other in _plugins):
        raise ValueError(f"another plugin is already named {plugin.name!r}")
    pluggy_manager = manager()
    try:
        pluggy_manager.register(hooks, plugin.name)
        pluggy_manager.check_pending()
        for name in declared:
            if pluggy_manager.parse_hookimpl_opts(hooks, name) is None:
                raise TypeError(f"its `{name}` must be marked with `@kitchen.backend.hookimpl`")
        # One plugin at a time, so that a failure is laid at the right door.
        others = [other for other in pluggy_manager.get_plugins() if other is not hooks]
        for defined in pluggy_manager.subset_hook_caller("kitchen_ops", others)():
            if strays := [op for op in defined if op not in ops.values()]:
                raise TypeError(f"kitchen_ops must return its ops, but gave {strays[0]!r}")
        backend_hook = pluggy_manager.subset_hook_caller("kitchen_backend", others)
        if backend_hook.get_hookimpls():
            (backend,) = backend_hook() or [None]  # pluggy leaves None out.
            if not isinstance(backend, Backend):
                raise TypeError(f"kitchen_backend must return a Backend, but gave {backend!r}")
            if backend.name != plugin.name:
                raise ValueError(f"its backend must be named {plugin.name!r}, not {backend.name!r}")
            plugin.backend = backend
    except BaseException:
        pluggy_manager.unregister(name=plugin.name)
        raise
    plugin.hooks = hooks


def register(plugin: object, name: str) -> None:
    """Add a plugin that has no entry point: a module or an object with hooks and `KITCHEN_API`."""
    with forking.lock:
        manager()
        entry = Plugin(name, None, None)
        _attach(entry, plugin)
        _plugins.append(entry)
        forget_choices()


def unregister(name: str) -> None:
    """Remove a plugin. Ops that it defined stay."""
    with forking.lock:
        entry = next((plugin for plugin in plugins() if plugin.name == name), None)
        if entry is None:
            raise ValueError(f"no plugin is named {name!r}")
        manager().unregister(name=name)
        _plugins.remove(entry)
        forget_choices()


def backends() -> list[BackendInfo]:
    """List every plugin, highest priority first, and probe those that have not been probed."""
    infos = [plugin.info() for plugin in plugins()]
    return sorted(infos, key=lambda info: (info.priority is None, -(info.priority or 0)))
