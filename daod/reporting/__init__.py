"""The HTML report on finished runs. docs/report.md describes the page."""

from daod.reporting.writing import ReportResult, write_report

__all__ = ["ReportResult", "write_report"]
