"""Formats a result as plain-text tables of per-agent scores and coefficients."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from io import StringIO

lazy from rich.box import Box
lazy from rich.console import Console
lazy from rich.table import Table

lazy from cofit.common.protocol.document import AgentResult, ResultDocument
lazy from cofit.results.diagnosis import assess_sites, list_findings

UNLIMITED_WIDTH = 1 << 30
"""A console width at which rich neither wraps nor truncates a line."""
_TRUNCATED_TERM_COUNT = 16  # a table with more than twice as many terms shows only this many
_HEADER_RULE_BOX = "    \n    \n----\n" + "    \n" * 5  # no borders; only a rule below the header
type _Agents = Mapping[str, AgentResult]


def format_result(document: ResultDocument) -> str:
    """Return a summary line, the scores and coefficients of each output, and notes on dropped data and alarms."""
    if not document.agents:
        return "No agent has reported."
    sections = [_format_heading(document)]
    for output in document.model.outputs:
        sections += [_format_scores(document.agents, output), _format_coefficients(document.agents, output)]
    if notes := "\n".join(map(replace_control_characters, _generate_notes(document))):
        sections.append(notes)
    return "\n\n".join(sections)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as a table whose header is `rows[0]`. The first column is left-aligned, the rest right-aligned."""
    header, *body = ([replace_control_characters(cell) for cell in row] for row in rows)
    table = Table(box=Box(_HEADER_RULE_BOX, ascii=True), show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left", no_wrap=True)
    for row in body:
        table.add_row(*row)
    # Markup is off because rich would parse the lag in `temp[t-1]` as a style tag.
    console = Console(
        file=(buffer := StringIO()),
        width=UNLIMITED_WIDTH,
        force_terminal=False,
        force_jupyter=False,
        color_system=None,
        markup=False,
        emoji=False,
        highlight=False,
    )
    console.print(table)
    return buffer.getvalue().removesuffix("\n")


def format_cell_number(value: float | None, digits: int = 4) -> str:
    """Return `value` with `digits` significant digits, or "-" for None."""
    return "-" if value is None else f"{value:.{digits}g}"


def replace_control_characters(text: str) -> str:
    """Replace non-printable characters with "?", so that remote text can't inject terminal escape sequences."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _format_heading(document: ResultDocument) -> str:
    agent_count = len(document.agents)
    heading = f"{document.model.kind} model, {agent_count} agent{'s' * (agent_count > 1)}, {document.rounds:,} rounds"
    if topology := document.topology:
        heading += f", {topology.kind} topology"
        if topology.L and agent_count > 1:
            heading += f" (delta = {topology.delta:.3g}, L = {topology.L})"
    return heading


def _format_scores(agents: _Agents, output: str) -> str:
    """Return a table with one row per agent for `output`. Columns that no agent has values for are omitted."""
    getters: dict[str, Callable[[AgentResult], Mapping[str, float | None]]] = {
        f"RMSE of {output}": lambda agent: agent.rmse,
        "last reading": lambda agent: agent.baseline_rmse,
        "free run": lambda agent: agent.free_run_rmse,
        "intercept": lambda agent: agent.intercept,
    }
    getters = {title: getter for title, getter in getters.items() if any(map(getter, agents.values()))}
    has_truth = all(agent.has_truth for agent in agents.values())
    rows = [["agent", "rows", "order", *getters, *(["error to truth", "if alone"] if has_truth else [])]]
    for name, agent in agents.items():
        scores = [format_cell_number(getter(agent).get(output)) for getter in getters.values()]
        errors = [format_cell_number(error, 3) for error in (agent.error, agent.alone_error) if has_truth]
        rows.append([name, f"{agent.rows_used:,}", str(agent.order), *scores, *errors])
    return format_table(rows)


def _format_coefficients(agents: _Agents, output: str) -> str:
    """Return a table of the first agent's coefficients for `output`, and whether all agents match to six digits."""
    first_name, first_agent = next(iter(agents.items()))
    rows = [
        [term, format_cell_number(value, 6), format_cell_number(first_agent.stderr[output][term], 2)]
        for term, value in first_agent.coefficients[output].items()
    ]
    visible_rows = rows if len(rows) <= 2 * _TRUNCATED_TERM_COUNT else rows[:_TRUNCATED_TERM_COUNT]
    lines = [format_table([[f"{output}[t] from", "coefficient", "std. error"], *visible_rows])]
    if hidden_count := len(rows) - len(visible_rows):
        lines.append(f"... and {hidden_count:,} more terms, which --json lists")
    distinct_estimates = {
        tuple(format_cell_number(value, 6) for value in agent.coefficients[output].values())
        for agent in agents.values()
    }
    if len(distinct_estimates) > 1:
        lines.append(f"These are {replace_control_characters(first_name)}'s; --json has every agent's.")
    elif len(agents) > 1:
        lines.append("Every agent holds these.")
    return "\n".join(lines)


def _generate_notes(document: ResultDocument) -> Iterator[str]:
    """Yield one line for each faulty site, kind of rejected data, active alarm or delivery backlog, and evictions."""
    agents = document.agents.values()
    yield from (f"{site} {text}" for site, text in list_findings(document, assess_sites(document)))
    totals_by_site = {name: _format_totals([agent.set_aside]) for name, agent in document.agents.items()}
    if totals := "; ".join(f"{totals} at {name}" for name, totals in totals_by_site.items() if totals):
        yield f"Set aside as sensor faults: {totals}"
    if totals := _format_totals(agent.dropped for agent in agents):
        yield f"Left out by the sources: {totals}"
    if document.evicted:
        yield f"Evicted: {', '.join(document.evicted)}"
    if totals := _format_totals(agent.monitoring.raised for agent in agents):
        yield f"Alarms raised: {totals}"
    for name, agent in document.agents.items():
        yield from (f"Alarm at {name}: {alarm}" for alarm in agent.monitoring.alarms)
        if agent.monitoring.undelivered:
            yield f"Not delivered by {name}: {agent.monitoring.undelivered:,} records"


def _format_totals[Key: str](counts_by_agent: Iterable[Mapping[Key, int]]) -> str:
    """Sum the counts by key, and return the positive totals as "key (total), ..."."""
    totals = sum(map(Counter, counts_by_agent), Counter[Key]())
    return ", ".join(f"{key} ({total:,})" for key, total in totals.items())
