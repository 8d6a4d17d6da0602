"""What the process and its devices impose: eval mode, seeds, dtypes and other ranks."""
