"""An audit's findings, file by file."""

from __future__ import annotations

from autotune.engines.audit.findings import Finding
from autotune.engines.audit.run import Audit
from autotune.engines.formats import ENGINES
from autotune.report.terminal import heading
from autotune.report.words import counted, printable

_KEYS_SHOWN = 6


def audit_report(audit: Audit) -> str:
    sections = [[heading(path), *map(_line, findings)] for path, findings in audit.findings.items()]
    if audit.not_covered:
        others = [printable(f"  {path}: {what}") for path, what in audit.not_covered.items()]
        sections.append([heading("Not covered"), *others])
    sections.append([_summary(audit)])
    return "\n\n".join("\n".join(lines) for lines in sections)


def _line(finding: Finding) -> str:
    keys = ", ".join(map(str, finding.rows[:_KEYS_SHOWN]))
    if (more := len(finding.rows) - _KEYS_SHOWN) > 0:
        keys += f" and {more} more"
    return printable(f"  {finding.level}{f' at M={keys}' if keys else ''}: {finding.message}")


def _summary(audit: Audit) -> str:
    counts = [counted(audit.count(level), level) for level in ("fault", "warning")]
    if audit.not_covered:
        counts.append(f"{counted(len(audit.not_covered), 'file')} not covered")
    return f"Checked {counted(len(audit.checked), 'table')} for {ENGINES[audit.engine]}: {', '.join(counts)}"
