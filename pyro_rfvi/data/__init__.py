"""Reading and checking the data that users pass."""
