"""The models that the papers compare against."""
