"""The state dicts that the ranks saved, as the metadata has them, and targets of their form."""

import collections
import functools
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from dcp_ext.compat.internals import global_shape, is_whole_tensor
from dcp_ext.compat.workarounds import attach, attached
from dcp_ext.errors import UntrustedPickleError, some_of, warn
from dcp_ext.format.catalog import address_of
from dcp_ext.format.tree_spec import (
    KINDS,
    PICKLED,
    UNKNOWN_KEYS,
    TreeSpec,
    encoded_tree_spec,
    spec_members,
    tree_spec_of,
    unpickled_kind,
)
from dcp_ext.planning.contexts import LoadContext
from dcp_ext.tensors.tree import KeyPath, children, dotted, flattened, leaves
from dcp_ext.tensors.views import identity, is_dense


@dataclass(frozen=True)
class Wanted:
    """A leaf of a target that `Saved.target` has made."""

    key: str  # in the checkpoint
    value: Any  # A tensor is filled in place. Anything else gives way to the saved value.
    rank: int | None = None  # whose value it is, if that is not left to the load
    device: torch.device | None = None  # for a new tensor


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


# From a saved tensor and what the target had in its place: one to fill, or a new one's device.
Choose: TypeAlias = Callable[[Form, Any], torch.Tensor | torch.device | None]


def same_form(form: Form, like: Any) -> torch.Tensor | torch.device | None:
    """The usual `Choose`. Only a target can say how a tensor is sharded, so that one must fit."""
    if not isinstance(like, torch.Tensor):
        return None
    fits = Form(tuple(global_shape(like)), like.dtype) == form
    return like if fits or not is_whole_tensor(like) else like.device


class Adapter:
    """Rides on a state dict, parts of which are to take the form that the checkpoint has."""

    unwanted: Collection[str] = ()  # members of the saved dict that it leaves out on purpose
    repeats: Collection[str] = ()  # saved keys whose values `adapt` has asked for under others
    refills: Collection[KeyPath] = ()  # paths from `adapt` whose containers keep their identity
    reads_only_part = False  # so no key is worth a warning for being unread

    def adapt(
        self, container: Mapping[Any, Any], trees: "SavedTrees", path: KeyPath
    ) -> Iterable[tuple[KeyPath, Any]]:
        """Paths below `container`, which is at `path`, each with what is to be there.

        A `Wanted` in that gets a saved value, and any other leaf stays as it is.
        """
        raise NotImplementedError

    def on(self, members: Mapping[Any, Any]) -> dict[Any, Any]:
        attach(container := collections.OrderedDict(members), self)
        return container

    @staticmethod
    def of(container: object) -> "Adapter | None":
        return attached(container, Adapter)


class SavedTrees:
    """The ranks' saved state dicts. `kept` has the keys that are not renamed, or None for all."""

    def __init__(
        self, context: LoadContext, rank: int, kept: Container[str] | None, *, trust_pickle: bool
    ) -> None:
        self.catalog, self.rank, self.kept = context.catalog, rank, kept
        self.trust_pickle, self.has_peers = trust_pickle, context.group.size > 1
        self._specs: dict[bytes | None, TreeSpec] = {}
        self._roots: dict[int, Saved] = {}
        self._filled: dict[Hashable, Hashable] = {}

    def at(self, path: KeyPath, rank: int | None = None) -> "Saved | None":
        """What `rank`, by default this one, saved at `path`. One that saved none gets rank 0's."""
        rank = self.rank if rank is None else rank
        if rank not in self._roots:
            metadata = self.catalog.metadata
            if (encoded := encoded_tree_spec(metadata, rank)) not in self._specs:
                self._specs[encoded] = tree_spec_of(metadata, rank)
            self._roots[rank] = Saved(self, rank, (), self._specs[encoded])
        root = self._roots[rank]
        return None if root.is_leaf else root.get(*path)

    def holders(self, path: KeyPath) -> Iterator["Saved"]:
        """What was saved at `path`: by this rank, and then in each other form of state dict."""
        seen = set()
        for rank in (self.rank, *range(self.catalog.world_size)):
            if (encoded := encoded_tree_spec(self.catalog.metadata, rank)) not in seen:
                seen.add(encoded)
                if saved := self.at(path, rank):
                    yield saved

    def may_fill(self, tensor: torch.Tensor, key: str) -> bool:
        """Whether `tensor` can be filled in place: it shares no memory with what is saved apart."""
        if not (is_whole_tensor(tensor) and is_dense(tensor)):
            return True
        if 0 in tensor.stride() and not tensor.is_contiguous():
            return False
        first = self._filled.setdefault(identity(tensor) or key, key)
        return first == key or self.addresses(str(first)) == self.addresses(key)

    def addresses(self, key: str) -> Hashable:
        """Where the items of `key` lie. Tied keys have the same addresses."""
        return tuple(address_of(item.location) for item in self.catalog.originals_of(key))


@dataclass(frozen=True, eq=False)
class Saved:
    """One value or container of one rank's saved state dict."""

    trees: SavedTrees
    rank: int
    path: KeyPath  # as DCP has it, with strings for a mapping's keys
    spec: TreeSpec

    @property
    def key(self) -> str:
        return dotted(self.path)

    @property
    def is_leaf(self) -> bool:
        return self.spec is None

    @property
    def is_list(self) -> bool:
        return isinstance(self.spec, list)

    @property
    def is_per_rank(self) -> bool:
        return self.key in self.trees.catalog.per_rank_keys

    @property
    def has_tensor(self) -> bool:
        """Whether it holds a tensor. A per-rank key may on this rank, and not on the lowest."""
        catalog = self.trees.catalog
        own = (catalog.value_for(key, self.rank) for key in self.keys & catalog.per_rank_keys)
        return any(map(catalog.tensor_entry, self.keys)) or any(v.shape is not None for v in own)

    @property
    def is_renamed(self) -> bool:
        kept = self.trees.kept
        return kept is not None and not all(key in kept for key in self.keys)

    @functools.cached_property
    def keys(self) -> set[str]:
        """The saved keys of all values at or below it."""
        return {dotted(path) for path, _ in leaves(self.spec, spec_members, self.path)}

    @functools.cached_property
    def parts(self) -> "dict[str | int, Saved]":
        members = spec_members(self.path, self.spec) or ()
        named = ((key if self.is_list else str(key), spec) for key, spec in members)
        return {part: Saved(self.trees, self.rank, (*self.path, part), s) for part, s in named}

    def get(self, *path: Any) -> "Saved | None":
        saved: Saved | None = self
        for part in path:
            saved = saved and saved.parts.get(part if saved.is_list else str(part))
        return saved

    def form(self, rank: int | None = None) -> Form | None:
        """The shape and dtype of a tensor, as `rank` gets it, by default this one."""
        catalog = self.trees.catalog
        entry = catalog.tensor_entry(self.key) if self.is_leaf else None
        shape = tuple(entry.size) if entry else None
        if entry and self.is_per_rank:
            shape = catalog.value_for(self.key, self.trees.rank if rank is None else rank).shape
        return None if entry is None or shape is None else Form(shape, entry.properties.dtype)

    def lacks_part_of(self, target: Any) -> bool:
        """Whether `target` is a mapping that asks for what only another rank saved."""
        entries = self.trees.catalog.metadata.state_dict_metadata
        wanted = flattened({self.key: target}) if isinstance(target, Mapping) else ()
        return any(key in entries and key not in self.keys for key in wanted)

    def target(self, like: Any = None, choose: Choose = same_form, *, borrow: bool = False) -> Any:
        """Containers of the saved form, with a `Wanted` for each value. `like` is the old target.

        With `borrow`, a per-rank value is that of the rank whose state dict this is.
        """
        if self.is_leaf:
            return self._wanted(like, choose, self.rank if borrow else None)
        old = dict(children(like))
        new: Any = [None] * len(self.parts) if self.is_list else self._empty_mapping(like)
        for key, member in self.members(like):
            new[key] = member.target(old.get(key), choose, borrow=borrow)
        return new

    def members(self, like: Any = None) -> "list[tuple[Any, Saved]]":
        """Its members with their true keys. Keys stored as strings are matched with `like`'s."""
        keys = [key for key, _ in spec_members(self.path, self.spec) or ()]
        if self._kind.startswith((UNKNOWN_KEYS, PICKLED)):
            keys = self._true_keys(keys, like if isinstance(like, Mapping) else {})
        return list(zip(keys, self.parts.values(), strict=True))

    @property
    def _kind(self) -> str:
        return self.spec[0] if isinstance(self.spec, tuple) else ""

    @functools.cached_property
    def _shell(self) -> dict[Any, None] | Exception:
        try:
            return unpickled_kind(self._kind, trust_pickle=self.trees.trust_pickle)
        except Exception as error:
            return error

    def _true_keys(self, texts: list[Any], like: Mapping[Any, Any]) -> list[Any]:
        known = {str(key): key for key in like}
        unknown = [text for text in texts if text not in known and isinstance(text, str)]
        numbers = [text for text in unknown if text.removeprefix("-").isdecimal()]
        if self._kind.startswith(PICKLED) and unknown:
            if isinstance(shell := self._shell, dict) and len(shell) == len(texts):
                return list(shell)
            raise UntrustedPickleError(
                f"The keys {some_of(unknown)} of {self.key!r} are of a class that was not loaded "
                f"({shell}). Pass trust_pickle=True, or allow it with "
                "torch.serialization.add_safe_globals."
            )
        if numbers and known and all(type(key) is int for key in like):
            known |= {text: int(text) for text in numbers}
        elif numbers:
            warn(
                f"{self.key!r} gets the keys {some_of(numbers)} as strings. The checkpoint does "
                "not say whether they were numbers."
            )
        return [known.get(text, text) for text in texts]

    def _empty_mapping(self, like: Any) -> dict[Any, Any]:
        if self._kind.startswith(PICKLED) and isinstance(self._shell, collections.defaultdict):
            like = self._shell
        if isinstance(like, collections.defaultdict):
            return collections.defaultdict(like.default_factory)
        new: dict[Any, Any] = KINDS.get(self._kind, dict)()
        return new

    def _wanted(self, like: Any, choose: Choose, rank: int | None) -> Wanted:
        key, catalog = self.key, self.trees.catalog
        if (form := self.form(rank)) is None:
            return Wanted(key, None if isinstance(like, torch.Tensor) else like, rank)
        chosen = choose(form, like)
        if isinstance(chosen, torch.Tensor):
            if (rank is None or not self.is_per_rank) and self.trees.may_fill(chosen, key):
                return Wanted(key, chosen)
            chosen = chosen.device
        entry = catalog.tensor_entry(key)
        if entry and len(entry.chunks) == 1 and key not in catalog.mesh_keys:
            return Wanted(key, None, rank, chosen)  # So it keeps its class, if it has its own.
        return Wanted(key, torch.empty(form.shape, dtype=form.dtype, device=chosen or "cpu"))
