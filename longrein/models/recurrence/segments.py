"""Cutting a tree into segments with no fork, which a kernel for plain sequences can run."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]
NO_PARENT = -1


@dataclass(frozen=True, kw_only=True)
class Level:
    """The segments that have equally many segments above them, the longest first. One call of a kernel runs them."""

    lengths: Indices
    cu_seqlens: Tensor
    """Where each segment starts among the level's nodes, and where the last one ends."""
    cu_seqlens_cpu: Tensor
    """The same on the host, so that a kernel need not wait for the device to read it."""
    parents: Tensor
    """For each segment, the one that it continues in the level before. In the first level, the number of its root."""
    saved: Tensor
    """The segments that end in a node whose state is saved."""


@dataclass(frozen=True, kw_only=True)
class ConvolutionRows:
    """How a tree is laid out as one sequence, in which the rows before each node are its nearest ancestors.

    The indices count the rows of a table that has each root's history, and then the nodes.
    """

    inputs: Tensor
    """The table's row for each place in the sequence."""
    outputs: Tensor
    """Each node's place in the sequence."""
    saved: Tensor
    """For each saved node, the table's rows that make up the history of its children, as [saved, history]."""


class Segments:
    """The nodes of one forward pass, cut after each node that forks or whose state is saved. All layers share it.

    A segment starts from the state in which its parent ends, so the segments run level by level.
    """

    def __init__(self, parents: Indices, device: torch.device, *, saved: Indices | None = None) -> None:
        """Cut the tree in which each node follows its parent, or is a root and has `NO_PARENT`.

        `saved` has the nodes after which the caller wants the state.
        """
        self._parents = parents
        self._saved = np.zeros(0, np.int64) if saved is None else saved
        self._device = device
        self._rows_by_history: dict[int, ConvolutionRows] = {}
        self._roots = np.flatnonzero(parents == NO_PARENT)
        self._branch_starts = np.union1d(0, np.flatnonzero(parents != np.arange(len(parents)) - 1))
        """The nodes that do not continue the node before them."""

        forks = parents[self._branch_starts]
        edges = np.unique(np.concatenate([self._branch_starts, forks + 1, self._saved + 1, [len(parents)]]))
        starts = edges[:-1]
        lengths = np.diff(edges)
        parent_segments = np.searchsorted(starts, parents[starts], "right") - 1  # A root's is NO_PARENT too.
        saved_segments = np.searchsorted(starts, self._saved, "right") - 1

        self.levels: list[Level] = []
        node_order = []
        saved_order = []
        place_in_level = np.zeros(len(starts), np.int64)
        members = np.flatnonzero(parent_segments == NO_PARENT)
        while len(members):
            members = members[np.argsort(-lengths[members], kind="stable")]
            place_in_level[members] = np.arange(len(members))
            if self.levels:
                continued = place_in_level[parent_segments[members]]
            else:
                continued = np.searchsorted(self._roots, starts[members])
            saved_here = np.flatnonzero(np.isin(saved_segments, members))
            self.levels.append(self._level(lengths[members], continued, place_in_level[saved_segments[saved_here]]))
            node_order += [np.arange(edges[segment], edges[segment + 1]) for segment in members]
            saved_order.append(saved_here)
            members = np.flatnonzero(np.isin(parent_segments, members))

        self.nodes_by_level = self._on_device(np.concatenate(node_order))
        """The nodes of each level's segments in turn."""
        self.node_places = self.nodes_by_level.argsort()
        """Each node's place in that order."""
        self.saved_places = self._on_device(np.concatenate(saved_order).argsort())
        """Each saved node's place among the saved segments of each level in turn."""

    @property
    def root_count(self) -> int:
        """The number of nodes that have no parent."""
        return len(self._roots)

    def convolution_rows(self, history: int) -> ConvolutionRows:
        """Lay the tree out for a convolution that reads each node and the `history` tokens before it."""
        if history not in self._rows_by_history:
            self._rows_by_history[history] = self._lay_out(history)
        return self._rows_by_history[history]

    def _lay_out(self, history: int) -> ConvolutionRows:
        nodes = np.arange(len(self._parents))
        first_node_row = history * self.root_count
        row_before = np.concatenate([np.arange(first_node_row) - 1, self._parents + first_node_row])
        row_before[self._roots + first_node_row] = history * np.arange(1, self.root_count + 1) - 1

        def history_ending_in(rows: Indices) -> Indices:
            columns = np.empty((len(rows), history), np.int64)
            for column in reversed(range(history)):
                columns[:, column] = rows
                rows = row_before[rows]
            return columns

        lead_ins = history_ending_in(row_before[self._branch_starts + first_node_row])
        inputs = np.insert(nodes + first_node_row, self._branch_starts.repeat(history), lead_ins.ravel())
        return ConvolutionRows(
            inputs=self._on_device(inputs),
            outputs=self._on_device(nodes + history * np.searchsorted(self._branch_starts, nodes, "right")),
            saved=self._on_device(history_ending_in(self._saved + first_node_row)),
        )

    def _level(self, lengths: Indices, parents: Indices, saved: Indices) -> Level:
        cu_seqlens = np.concatenate([[0], lengths.cumsum()])
        return Level(
            lengths=lengths,
            cu_seqlens=self._on_device(cu_seqlens),
            cu_seqlens_cpu=torch.from_numpy(cu_seqlens),
            parents=self._on_device(parents),
            saved=self._on_device(saved),
        )

    def _on_device(self, indices: Indices) -> Tensor:
        return torch.tensor(indices, device=self._device)
