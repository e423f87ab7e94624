"""A model's loss and derivatives over chunks of data, independent of any framework."""
