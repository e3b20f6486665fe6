"""`report.html`: one self-contained page of whatever `train`, `eval` and `bench` left in a folder."""
