"""The multi-token prediction (MTP) head that a target ships."""
