"""YAML -> a checked recipe -> Keras objects."""
