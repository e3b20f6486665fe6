"""`report.html`: one self-contained page of whatever `train`, `eval` and `bench` left in a folder."""

from draftsmith.report.files import RESULTS, check_files, check_folder, default_folder, identify_draft
from draftsmith.report.page import pieces, save_result, write_report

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
