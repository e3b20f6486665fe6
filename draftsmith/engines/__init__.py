"""An adapter for each engine, child processes, and the HTTP client."""
