"""DFlash2."""
