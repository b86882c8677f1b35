"""Sound bounds by linear relaxation, in two engines."""
