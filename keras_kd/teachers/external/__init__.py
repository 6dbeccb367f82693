"""Each kind of teacher that is not a Keras model, and the Keras model that stands in for it."""
