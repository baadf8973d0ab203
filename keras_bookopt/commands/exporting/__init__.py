"""A trained model as one of stock Keras layers, with a table's preprocessing in front."""
