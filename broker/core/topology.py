"""The communication graph of each round, as a cycle of doubly stochastic matrices: the paper's A_k."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from cofit.common.config.network import NetworkConfig
from cofit.common.errors import InputError
from cofit.common.protocol.messages import Links

_RANDOM_CYCLE_LENGTH = 8  # Small, because an agent keeps one connection per neighbour.
_SUM_TOLERANCE = 1e-9
_MAX_SAMPLED_AGENTS, _MAX_MIXING_ROUNDS = 8, 2000

type Graph = list[dict[int, float]]
"""Row i maps j to a_ij, the weight that agent i gives agent j. It includes the diagonal entry."""


@dataclass(frozen=True)
class Topology:
    """The graphs over the agents in `names`. Round k uses `cycle[k % len(cycle)]`."""

    names: list[str]
    cycle: list[Graph]

    @cached_property
    def links(self) -> dict[str, list[Links]]:
        """Each agent's incoming weights and outgoing edges, for each graph of the cycle."""
        links: dict[str, list[Links]] = {name: [] for name in self.names}
        for graph in self.cycle:
            targets: list[list[str]] = [[] for _ in graph]
            for i, row in enumerate(graph):
                for j in row.keys() - {i}:
                    targets[j].append(self.names[i])
            for i, row in enumerate(graph):
                sources = {self.names[j]: weight for j, weight in row.items() if j != i}
                links[self.names[i]].append(Links(self_weight=row[i], sources=sources, targets=targets[i]))
        return links

    @property
    def delta(self) -> float:
        """The minimum edge weight."""
        return min(weight for graph in self.cycle for row in graph for weight in row.values())

    @cached_property
    def joint_rounds(self) -> int | None:
        """The paper's L: the union of any L consecutive graphs is strongly connected. None if there is no such L."""
        weight_matrices = [_build_weight_matrix(graph) for graph in self.cycle]
        if not _is_connected(sum(weight_matrices[1:], weight_matrices[0])):
            return None
        max_length = 1
        for start in range(len(weight_matrices)):
            union, length = weight_matrices[start], 1
            while not _is_connected(union):
                union, length = union + weight_matrices[(start + length) % len(weight_matrices)], length + 1
            max_length = max(max_length, length)
        return max_length

    @cached_property
    def propagation_rounds(self) -> int:
        """The worst-case number of rounds for a message to reach every agent; 0 if the graphs are not connected."""
        if self.joint_rounds is None:
            return 0
        all_agents_mask, max_round_count = (1 << len(self.names)) - 1, 0
        for start in range(len(self.cycle)):
            received_masks, round_count = [1 << i for i in range(len(self.names))], 0
            while any(mask != all_agents_mask for mask in received_masks):
                graph, previous_masks = self.cycle[(start + round_count) % len(self.cycle)], received_masks.copy()
                for i, row in enumerate(graph):
                    for j in row:
                        received_masks[i] |= previous_masks[j]
                round_count += 1
            max_round_count = max(max_round_count, round_count)
        return max_round_count

    @cached_property
    def unevenness(self) -> float:
        """The excess of an agent's squared weights a^(k,l) over 1/n, summed over the rounds until a row is mixed."""
        if self.joint_rounds is None:
            return 0.0
        agent_count, transposed_matrices = (
            len(self.names),
            [_build_weight_matrix(graph).T for graph in reversed(self.cycle)],
        )
        weights, total = np.eye(agent_count)[:, :: -(-agent_count // _MAX_SAMPLED_AGENTS)], 0.0
        for age in range(_MAX_MIXING_ROUNDS):
            weights = transposed_matrices[age % len(transposed_matrices)] @ weights
            total += (excess := (weights**2).sum(axis=0).mean() - 1 / agent_count)
            if excess < 0.01 / agent_count:
                break
        return max(float(total), 0.0)

    def format_summary(self) -> str:
        """Return a one-line description for the log."""
        agent_text = f"{len(self.names)} agent{'s' * (len(self.names) > 1)}"
        if self.joint_rounds is None or len(self.names) == 1:
            return f"{agent_text}, alone"
        graph_text = "one graph" if len(self.cycle) == 1 else f"{len(self.cycle)} graphs in turn"
        return f"{agent_text} start mixing, over {graph_text} (delta = {self.delta:.3g}, L = {self.joint_rounds})"

    def build_links_with_observers(self, evicted_names: list[str]) -> dict[str, list[Links]]:
        """Return `links` plus an edge to each of `evicted_names`, which copies one member's matrix and sends none."""
        cycles = dict(self.links)
        for index, name in enumerate(evicted_names):
            sender = self.names[index % len(self.names)]
            cycles[sender] = [links.model_copy(update={"targets": [*links.targets, name]}) for links in cycles[sender]]
            cycles[name] = [Links(self_weight=0.0, sources={sender: 1.0}, targets=[])]
        return cycles


def build_topology(config: NetworkConfig, names: list[str], listed_names: list[str]) -> Topology:
    """Return the graphs of `config.topology` over the contributing agents `names`.

    User-defined matrices are indexed by `listed_names`, and apply unchanged only while `names` equals that list.
    """
    kind, agent_count = config.topology, len(names)
    if isinstance(kind, list) and names == listed_names:
        cycle = [[{j: weight for j, weight in enumerate(row) if weight > 0} for row in matrix] for matrix in kind]
    elif isinstance(kind, list):
        cycle = _restrict_topology(build_topology(config, listed_names, listed_names), names)
    elif agent_count == 1 or kind == "alone":
        cycle = [[{i: 1.0} for i in range(agent_count)]]
    elif kind == "complete" or (kind == "ring" and agent_count <= 3):
        cycle = [[dict.fromkeys(range(agent_count), 1 / agent_count) for _ in names]]
    elif kind == "ring":
        cycle = [[{(i + distance) % agent_count: 1 / 3 for distance in (-1, 0, 1)} for i in range(agent_count)]]
    elif kind == "random":
        generator = np.random.default_rng([config.graph_seed, agent_count])
        cycle = [
            _build_one_peer_graph(generator.permutation(agent_count).tolist(), 1, generator.uniform(0.3, 0.7))
            for _ in range(_RANDOM_CYCLE_LENGTH)
        ]
    else:
        cycle = _build_exponential_cycle(agent_count)
    return Topology(names, cycle)


def _build_exponential_cycle(agent_count: int) -> list[Graph]:
    return [
        _build_one_peer_graph(list(range(agent_count)), 1 << power, 0.5)
        for power in range(max(1, (agent_count - 1).bit_length()))
    ]


def _build_one_peer_graph(ring: list[int], distance: int, weight: float) -> Graph:
    """Return a graph in which each agent gives `weight` to the agent `distance` positions before it in `ring`."""
    graph: Graph = [{agent: 1.0} for agent in range(len(ring))]
    for position, agent in enumerate(ring):
        if (source := ring[position - distance]) != agent:
            graph[agent] = {agent: 1 - weight, source: weight}
    return graph


def _restrict_topology(full_topology: Topology, names: list[str]) -> list[Graph]:
    """Return the graphs of `full_topology` over `names`, or the exponential cycle if they can't connect `names`.

    Each path through absent agents is contracted to one edge, which keeps the matrices doubly stochastic.
    """
    if not set(names) <= set(full_topology.names):
        return _build_exponential_cycle(len(names))
    present = [full_topology.names.index(name) for name in names]
    absent = [index for index in range(len(full_topology.names)) if index not in present]
    cycle = []
    for graph in full_topology.cycle:
        matrix = _build_weight_matrix(graph).toarray()
        path_weights = np.linalg.pinv(np.eye(len(absent)) - matrix[np.ix_(absent, absent)])
        matrix = (
            matrix[np.ix_(present, present)]
            + matrix[np.ix_(present, absent)] @ path_weights @ matrix[np.ix_(absent, present)]
        )
        cycle.append(
            [{j: min(weight, 1.0) for j, weight in enumerate(row) if weight > 1e-14} for row in matrix.tolist()]
        )
    return cycle if Topology(names, cycle).joint_rounds else _build_exponential_cycle(len(names))


def check_topology(config: NetworkConfig, listed_names: list[str]) -> None:
    """Raise InputError unless user-defined matrices over `listed_names` satisfy the paper's Assumption 4.1."""
    if not isinstance(config.topology, list):
        return
    if not config.topology or not listed_names:
        raise InputError("network.topology: matrices need at least one entry, and agents listed under [agents]")
    for matrix_number, rows in enumerate(config.topology, 1):
        location, agent_count = f"network.topology, matrix {matrix_number}", len(listed_names)
        if len(rows) != agent_count or any(len(row) != agent_count for row in rows):
            raise InputError(
                f"{location}: it must be {agent_count} by {agent_count}, with a row and a column for each agent"
            )
        matrix = np.array(rows)
        for i, j in np.argwhere((matrix < 0) | (matrix > 1))[:1]:
            raise InputError(f"{location}, row {i + 1}, column {j + 1}: {matrix[i, j]:g} is not a weight from 0 to 1")
        for i in np.flatnonzero(matrix.diagonal() == 0)[:1]:
            raise InputError(
                f"{location}, row {i + 1}: {listed_names[i]} gives itself no weight; make the diagonal positive"
            )
        for axis_name, sums in (("row", matrix.sum(axis=1)), ("column", matrix.sum(axis=0))):
            for i in np.flatnonzero(abs(sums - 1) > _SUM_TOLERANCE)[:1]:
                raise InputError(
                    f"{location}, {axis_name} {i + 1} ({listed_names[i]}): it sums to {sums[i]:.12g}; "
                    "every row and column must sum to 1 (a weight-balanced graph)"
                )
    if build_topology(config, listed_names, listed_names).joint_rounds is None:
        raise InputError(
            "network.topology: the graphs are not strongly connected, even together, so some agents are "
            'unreachable from others; add edges, or use "alone"'
        )


def _build_weight_matrix(graph: Graph) -> csr_array:
    rows, columns, weights = zip(*((i, j, w) for i, row in enumerate(graph) for j, w in row.items()), strict=True)
    return csr_array((weights, (rows, columns)), shape=(len(graph), len(graph)))


def _is_connected(weight_matrix: csr_array) -> bool:
    return bool(connected_components(weight_matrix, connection="strong", return_labels=False) == 1)
