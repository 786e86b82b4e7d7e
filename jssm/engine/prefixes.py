"""States after the prefixes that texts share, in a radix tree of their tokens."""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from jssm.engine.budget import Budget
from jssm.engine.encoding import common_length
from jssm.engine.pool import Saved
from jssm.engine.requests import Job

LEAST_SAVING = 32
"""Fewer tokens get a state of their own only if they are all of a waiting job's context."""

CHAT_TAIL = 8
"""The last tokens of a chat prompt open the reply, which a template may write otherwise in the next turn."""


@dataclasses.dataclass(eq=False)
class Node:
    """The tokens from the root to the end of this node's own."""

    tokens: np.ndarray
    length: int
    parent: "Node | None" = None
    key: Hashable = None  # among its parent's children: its first token or, below the root, a job's `start`
    children: dict[Hashable, "Node"] = dataclasses.field(default_factory=dict)
    waiting: int = 0  # the waiting sequences that start with it
    ending: int = 0  # those among them that share nothing more
    users: int = 0  # the sequences, waiting or running, that refer to it
    saved: Saved | None = None
    size: int = 0  # the bytes set aside for `saved`. While that is None, a sequence is on its way here

    def adopt(self, child: "Node") -> None:
        child.parent, child.key = self, int(child.tokens[0])
        self.children[child.key] = child

    def path(self) -> list["Node"]:
        """List the nodes from below the root to this one."""
        nodes, node = [], self
        while node.parent:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class Claim(NamedTuple):
    known: int  # the tokens that `saved` has had
    saved: Saved | None
    forks: list[Node]  # where the sequence is to leave a copy of its state


class Prefixes:
    """A state that a waiting sequence starts with stays. The others make room, the oldest first."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._root = budget, Node(np.zeros(0, np.int32), 0)
        self._idle: collections.OrderedDict[Node, None] = collections.OrderedDict()  # kept, but not awaited
        self._used = self._idle_bytes = self._promises = 0

    def expect(self, job: Job) -> Node:
        """Note a sequence that waits. It can share its tokens up to the first whose output it wants."""
        node = self._node_of(job, job.tokens[: job.context + 1])
        node.users, node.ending = node.users + 1, node.ending + 1
        for each in node.path():
            each.waiting += 1
            self._wake(each)
        return node

    def claim(self, node: Node, job: Job, keeps_turn: bool) -> Claim | None:
        """Start a waiting sequence from its longest kept prefix, or give None if it had better wait."""
        path = node.path()
        known = next((each for each in reversed(path) if each.size), path[0])
        if known.size and not known.saved:
            return None
        forks = self._forks(path[path.index(known) :], job)
        if forks and self._promises and not self._has_room(self._size(job, forks[0])):
            return None
        turn_end = node.length - CHAT_TAIL
        if keeps_turn and turn_end - (forks[-1] if forks else known).length >= LEAST_SAVING:
            forks.append(self._node_of(job, job.tokens[:turn_end]))
        saved = known.saved
        for fork in forks:  # or making room could prune them
            fork.users += 1
        self.withdraw(node)
        # The samples of one request read their prompt once, whatever the room.
        is_owed = job.settings.n > 1 and node.ending > 0
        reserved = [each for each in forks if self._reserve(each, job, is_owed and each is node)]
        for fork in forks:
            self.leave(fork, [])
        return Claim(known.length, saved, reserved)

    def withdraw(self, node: Node) -> None:
        """Note that a sequence waits no more."""
        node.ending -= 1
        for each in node.path():
            each.waiting -= 1
            self._rest(each)

    def keep(self, fork: Node, saved: Saved) -> None:
        fork.saved, self._promises = saved, self._promises - 1
        self._rest(fork)

    def remember(self, job: Job, tokens: np.ndarray, copy: Callable[[], Saved]) -> None:
        """Keep the state after some tokens, if there is room, in case a later request starts with them."""
        node = self._node_of(job, tokens)
        if not node.size and self._reserve(node, job):
            self.keep(node, copy())
        self._prune(node)

    def leave(self, node: Node, forks: list[Node]) -> None:
        """Forget a sequence that does not wait, and the forks that it has not reached."""
        for fork in forks:
            self._promises -= 1
            self._drop(fork)
        node.users -= 1
        self._prune(node)

    def clear(self) -> None:
        """Drop every state that nothing waits for."""
        while self._idle:
            self._drop(next(iter(self._idle)))

    def _forks(self, path: list[Node], job: Job) -> list[Node]:
        """Find the nodes after the first at which other texts part from that of a waiting sequence."""
        forks, since = [], path[0].length
        for node in path[1:]:
            is_last, saving = node is path[-1], node.length - since
            is_context, is_branch = node.ending > is_last, len(node.children) > (not is_last)
            if is_last and is_context and job.settings.n > 1:
                forks.append(node)
            elif self._budget.prefix_memory and (
                (is_context and saving > 1) or (is_branch and saving >= LEAST_SAVING)
            ):
                forks.append(node)
                since = node.length
        return forks

    def _size(self, job: Job, node: Node) -> int:
        return self._budget.state_bytes(job.before + node.length)

    def _has_room(self, size: int) -> bool:
        return self._used - self._idle_bytes + size <= self._budget.prefix_memory

    def _reserve(self, node: Node, job: Job, regardless: bool = False) -> bool:
        if not (self._has_room(size := self._size(job, node)) or regardless):
            return False
        node.size, self._used, self._promises = size, self._used + size, self._promises + 1
        while self._idle and self._used > self._budget.prefix_memory:
            self._drop(next(iter(self._idle)))
        return True

    def _wake(self, node: Node) -> None:
        if node in self._idle:
            del self._idle[node]
            self._idle_bytes -= node.size

    def _rest(self, node: Node) -> None:
        """Deal with a state that may no longer be awaited."""
        if node.waiting or not node.saved:
            return
        budget = self._budget
        # One that follows a given state would keep that alive.
        if node.length < LEAST_SAVING or node.path()[0].key is not None or self._used > budget.prefix_memory:
            self._drop(node)
            return
        self._idle[node], self._idle_bytes = None, self._idle_bytes + node.size
        if len(self._idle) > budget.batch_size and not budget.keeps_everything:
            self._drop(next(iter(self._idle)))

    def _drop(self, node: Node) -> None:
        self._wake(node)
        self._used, node.size, node.saved = self._used - node.size, 0, None
        self._prune(node)

    def _prune(self, node: Node) -> None:
        """Remove the nodes that no longer mark anything."""
        while (parent := node.parent) and not (node.users or node.size or node.children):
            del parent.children[node.key]
            node.parent, node = None, parent
        if parent and node.length and len(node.children) == 1 and not (node.users or node.size):
            (child,) = node.children.values()
            child.tokens, node.parent = np.concatenate([node.tokens, child.tokens]), None
            parent.adopt(child)

    def _node_of(self, job: Job, tokens: np.ndarray) -> Node:
        node = self._root.children.setdefault(job.start, Node(self._root.tokens, 0, self._root, job.start))
        while len(rest := tokens[node.length :]):
            key = int(rest[0])
            if key not in node.children:
                node.adopt(Node(rest.copy(), len(tokens)))
            child = node.children[key]
            if (shared := common_length(child.tokens, rest)) < len(child.tokens):
                upper = Node(child.tokens[:shared].copy(), node.length + shared, waiting=child.waiting)
                child.tokens = child.tokens[shared:]
                upper.adopt(child)
                node.adopt(upper)
            node = node.children[key]
        return node
