"""The private names of Keras and TensorFlow that the package relies on, by topic.

Each is looked up through `access` at the moment when it is needed. A name that a later version
has removed therefore stops only the feature that needs it, and with a clear error.
"""
