"""Hidden states streamed from engines in other processes, over Mooncake."""
