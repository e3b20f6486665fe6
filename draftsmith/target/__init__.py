"""What the target model is, and running it in this process."""
