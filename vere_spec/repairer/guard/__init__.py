"""`--method guard`: nodes behind the model that test its outputs, and replace those that would violate a property."""
