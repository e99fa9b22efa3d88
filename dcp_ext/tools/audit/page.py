"""The HTML report: one file, with no scripts and nothing to fetch."""

from collections.abc import Sequence

import jinja2

from dcp_ext.tools import text
from dcp_ext.tools.audit import charts
from dcp_ext.tools.audit import findings as tables
from dcp_ext.tools.audit.summary import Summary
from dcp_ext.version import __version__


def render_page(summary: Summary, logs: Sequence[str]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dcp_ext.tools.audit"),
        autoescape=True,
        finalize=_displayed,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        size=text.human_size, time=text.human_time, counted=text.counted, moment=text.moment
    )
    environment.globals.update(charts=charts, tables=tables)
    template = environment.get_template("report.html")
    return template.render(summary=summary, logs=logs, version=__version__)


def _displayed(value: object) -> object:
    """Prepares a value for the page. It spells out characters that would hide or reorder text."""
    if isinstance(value, float):
        return round(value, 2)
    return text.printable(value) if type(value) is str else value  # A subclass is a macro's HTML.
