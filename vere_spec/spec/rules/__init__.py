"""Rule files: what is wanted of a model, by name. `grammars/rules.lark` has their syntax."""
