"""`report.html`: one self-contained page of whatever `train`, `eval` and `bench` left in a folder."""

from draftsmith.report.page import pieces, save_result, write_report
from draftsmith.report.results import RESULTS, check_files, check_folder, default_folder, identify_draft

__all__ = [
    "RESULTS",
    "check_files",
    "check_folder",
    "default_folder",
    "identify_draft",
    "pieces",
    "save_result",
    "write_report",
]
