"""One pass of a Keras model, as taps with their heads, masks and channel order."""
